"""`portkit.release`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from portkit.checkpoint import hub
from portkit.conversion import pipeline
from portkit.conversion import reading as reader
from portkit.conversion.destination import prepare_folder
from portkit.conversion.hashing import hashing, watching
from portkit.conversion.request import Request
from portkit.errors import InputError, PortkitError
from portkit.events import SILENT, Reporter
from portkit.fitting.budget import SIZE, Size
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import resolve
from portkit.releases import cluster, describing, rounds
from portkit.releases.executors import Executor, Progress
from portkit.releases.plan import LARGEST_FILE, Plan, chosen_types, plans
from portkit.releases.record import Release
from portkit.releases.stock import Stock
from portkit.releases.summary import summarise
from portkit.releases.terms import read_terms
from portkit.releases.uploading import Destination
from portkit.system.files import real
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace


@dataclass(frozen=True)
class Released:
    """What became of one target."""

    folder: Path
    record: Release | None  # None if the source itself was refused
    made: tuple[str, ...]  # the types that this run made; the others were there
    failed: dict[str, str]  # why, by type
    warnings: tuple[str, ...]
    repo: str | None = None
    commit: str | None = None  # of the upload


def release(
    *targets: PathLike,
    outdir: PathLike,
    types: str | Iterable[str] | None = None,
    calibration: PathLike | None = None,
    imatrix: PathLike | None = None,
    source: PathLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    model_name: str | None = None,
    base_model: str | None = None,
    split_max_size: str | int = LARGEST_FILE,
    mmproj: bool = True,
    strict: bool = False,
    skip_checks: Iterable[str] = (),
    pre_tokenizer: str | None = None,
    trust_remote_code: bool = False,
    upload: str | None = None,
    branch: str | None = None,
    public: bool = False,
    replace_card: bool = False,
    ray: str | None = None,
    dry_run: bool = False,
    on_plan: Callable[[Sequence[Plan]], None] = lambda _: None,
    reporter: Reporter = SILENT,
) -> list[Released]:
    """Make, prove and describe many types of each target. The arguments are those of `portkit release`.

    A type that fails raises nothing: it is in its result's `failed`.
    """
    if not targets or (targets[1:] and (source or model_name or base_model or (upload and "{name}" not in upload))):
        raise InputError(
            "Give one target or several. With several, --upload needs {name} in it, as in owner/{name}-GGUF, "
            "and --source, --model-name and --base-model can't be given."
        )
    if base_model and not hub.REPO_ID.fullmatch(base_model):
        raise InputError(f"--base-model is {base_model}. Give a hub id, such as owner/name.")
    if (largest := SIZE.fullmatch(str(split_max_size)) and Size.parse(str(split_max_size)).in_bytes(0)) in (None, 0):
        raise InputError(f"--split-max-size is {split_max_size}. Give a size such as {LARGEST_FILE}.")
    options = Options(
        calibration=Path(calibration).absolute() if calibration else None,
        imatrix=Path(imatrix).absolute() if imatrix else None,
        model_name=model_name,
        largest_file=largest or None,
        mmproj=mmproj,
        skip_checks=tuple(skip_checks),
        pre_tokenizer=pre_tokenizer,
        trust_remote_code=trust_remote_code,
    )
    outdir, resolved = (
        real(Path(outdir).expanduser()),
        [resolve(each, source, revision, subfolder) for each in targets],
    )
    on_plan(planned := plans(resolved, options, chosen_types(types, reporter), outdir))
    if dry_run:
        return []
    for plan in planned:
        prepare_folder(plan.folder, "--outdir")
    require_disk(outdir, sum(plan.disk for plan in planned))
    progress = Progress(reporter, sum(len(plan.steps) for plan in planned))
    with ExitStack() as stack:
        executor = stack.enter_context(cluster.joined(ray)) if ray else Executor()
        executor.require_shared(outdir, [])
        stocks, refused = _read(planned, strict, stack, progress)
        executor.require_shared(outdir, [path for stock in stocks.values() for path in stock.inputs])
        repos = {name: upload.replace("{name}", name) for name in stocks if upload}
        places = {name: Destination(repo, branch, public, replace_card).opened() for name, repo in repos.items()}
        rounds.make(stocks, executor, progress)
    records = {name: summarise(stock, base_model) for name, stock in stocks.items()}
    for name, record in records.items():
        describing.describe(stocks[name], record, replace_card)
    results = []
    for plan in planned:
        if (stock := stocks.get(plan.name)) is None:
            results.append(Released(plan.folder, None, (), dict.fromkeys(plan.types, refused[plan.name]), ()))
            continue
        to = places.get(plan.name) if (record := records[plan.name]).files else None
        repo, commit = (to.repo, describing.upload(stock, record, to, progress)) if to else (None, None)
        warnings = tuple(progress.warnings)
        results.append(Released(plan.folder, record, tuple(stock.made), stock.failed, warnings, repo, commit))
    return results


def _read(
    planned: list[Plan], strict: bool, stack: ExitStack, progress: Progress
) -> tuple[dict[str, Stock], dict[str, str]]:
    """Each source is read, tried as a miniature and hashed here, once. With several, a refusal stops only its own."""
    stocks, refused = {}, {}
    for plan in planned:
        try:
            request = Request(
                plan.target,
                replace(plan.options, outtype="f32", imatrix=None, calibration=None),
                verify=True,
                strict=strict,
            )
            reading = reader.read(request, stack.enter_context(workspace()), progress)
            with watching(reading.inputs), hashing(reading.inputs[0]) as hashes:
                reading = pipeline.checked(reading, stack, plan.folder)
                progress.step("Hashing the source")
                origin = hashes.origin()
            reading = replace(reading, shared=stack.enter_context(workspace(plan.folder)))
            stocks[plan.name] = Stock(plan, reading, origin, read_terms(plan.target, progress))
        except PortkitError as error:
            if not planned[1:]:
                raise
            refused[plan.name] = str(error)
            progress.done += len(plan.steps)
    return stocks, refused
