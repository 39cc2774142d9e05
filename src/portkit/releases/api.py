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
from portkit.conversion.manifest import SUFFIX
from portkit.conversion.request import Request
from portkit.errors import InputError, PortkitError
from portkit.events import SILENT, Reporter
from portkit.fitting.budget import Size
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import resolve
from portkit.releases import card, cluster, rounds, uploading
from portkit.releases.chart import chart
from portkit.releases.executors import Executor, Progress
from portkit.releases.plan import LARGEST_FILE, Plan, chosen_types, plans
from portkit.releases.record import CARD, CHART, MODELFILE, RECORD, Release
from portkit.releases.stock import Stock
from portkit.releases.summary import summarise
from portkit.system.machine import require_disk
from portkit.system.workspace import publish, workspace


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
    if (largest := Size.parse(str(split_max_size)).in_bytes(0)) < 1:
        raise InputError(f"--split-max-size is {split_max_size}. Give a size such as {LARGEST_FILE}.")
    options = Options(
        calibration=Path(calibration).absolute() if calibration else None,
        imatrix=Path(imatrix).absolute() if imatrix else None,
        model_name=model_name,
        largest_file=largest,
        mmproj=mmproj,
        skip_checks=tuple(skip_checks),
        pre_tokenizer=pre_tokenizer,
        trust_remote_code=trust_remote_code,
    )
    outdir, resolved = (
        Path(outdir).expanduser().resolve(),
        [resolve(each, source, revision, subfolder) for each in targets],
    )
    on_plan(planned := plans(resolved, options, chosen_types(types, reporter), outdir))
    if dry_run:
        return []
    for plan in planned:
        prepare_folder(plan.folder)
    require_disk(outdir, sum(plan.disk for plan in planned))
    repos = {plan.name: upload.replace("{name}", plan.name) for plan in planned if upload}
    places = {name: uploading.Destination(repo, branch, public, replace_card).opened() for name, repo in repos.items()}
    progress, results = Progress(reporter, sum(len(plan.steps) for plan in planned)), []
    with ExitStack() as stack:
        executor = stack.enter_context(cluster.joined(ray)) if ray else Executor()
        executor.require_shared(outdir, [])
        stocks, refused = _read(planned, strict, stack, progress)
        executor.require_shared(outdir, [path for stock in stocks.values() for path in stock.inputs])
        rounds.make(stocks, executor, progress)
    for plan in planned:
        if not (stock := stocks.get(plan.name)):
            results.append(Released(plan.folder, None, (), dict.fromkeys(plan.types, refused[plan.name]), ()))
            continue
        _describe(plan.folder, record := summarise(stock, base_model), stock, replace_card)
        to = places.get(plan.name) if record.files else None
        repo, commit = (to.repo, _upload(to, plan.folder, record, progress)) if to else (None, None)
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
            stocks[plan.name] = Stock(
                plan, replace(reading, shared=stack.enter_context(workspace(plan.folder))), origin
            )
        except PortkitError as error:
            if not planned[1:]:
                raise
            refused[plan.name] = str(error)
            progress.done += len(plan.steps)
    return stocks, refused


def _describe(folder: Path, record: Release, stock: Stock, replace_card: bool) -> None:
    """A file that would stay the same is left untouched."""
    texts = {RECORD: record.text()}
    if record.files:
        found = {CHART: chart(record), MODELFILE: card.modelfile(record), CARD: card.readme(record)}
        texts |= {name: text for name, text in found.items() if text}
    files = {name: text.encode() for name, text in texts.items()}
    files |= {name: stock.plan.target.source.path(name).read_bytes() for name in record.licence_files}
    there = {name: (folder / name).read_bytes() for name in (*files, CARD, MODELFILE) if (folder / name).is_file()}
    for name in {CARD, MODELFILE} & there.keys():
        if not card.is_ours(there[name]) and not replace_card and name in files:
            del files[name]
            stock.reading.findings.warn(
                f"{folder / name} is not as portkit wrote it, so it stays. --replace-card replaces it."
            )
        elif card.is_ours(there[name]) and name not in files:  # it would list files that no longer count
            (folder / name).unlink()
    with workspace(folder) as scratch:
        for name in (changed := [name for name in files if there.get(name) != files[name]]):
            (scratch / name).write_bytes(files[name])
        publish(scratch, {name: name for name in changed})


def _upload(to: uploading.Destination, folder: Path, record: Release, progress: Progress) -> str:
    entries = [*reversed(record.files), *filter(None, [record.projector])]
    sets = [[*(each.file for each in entry.outputs), entry.manifest] for entry in entries]
    sets += [[record.imatrix.file, record.imatrix.file + SUFFIX]] if record.imatrix else []
    sets += [[name for name in (*record.licence_files, CHART, MODELFILE, RECORD) if (folder / name).exists()]]
    hashes = {each.file: each.sha256 for entry in entries for each in entry.outputs}
    return uploading.upload(
        to, [{name: folder / name for name in names} for names in sets], folder / CARD, hashes, progress
    )
