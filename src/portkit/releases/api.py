"""`portkit.release`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from portkit.checkpoint import hub
from portkit.conversion import pipeline
from portkit.conversion import reading as reader
from portkit.conversion.destination import prepare_folder
from portkit.conversion.hashing import hashing, watching
from portkit.conversion.manifest import Origin
from portkit.conversion.replacing import Folder, read_manifest, refusal, require_replaceable
from portkit.conversion.request import Request
from portkit.errors import InputError, PortkitError
from portkit.events import SILENT, Reporter
from portkit.fitting.budget import SIZE, Size
from portkit.intake.options import Options, PathLike
from portkit.intake.targets import resolve
from portkit.releases import cluster, describing, rounds, uploading
from portkit.releases.executors import Executor, Progress
from portkit.releases.plan import LARGEST_FILE, Plan, chosen_types, plans, with_earlier_run
from portkit.releases.record import RECORD, Release
from portkit.releases.repository import Destination
from portkit.releases.stock import Stock
from portkit.releases.summary import summarise
from portkit.system.files import real
from portkit.system.fingerprint import hash_inputs
from portkit.system.machine import require_disk
from portkit.system.storage import locked
from portkit.system.workspace import recover, workspace
from portkit.upstream.runtime import open_runtime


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
    overwrite: bool = False,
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
    if branch and not upload:
        raise InputError("--branch is the branch to upload to. Give --upload too, or use --source-revision.")
    if base_model and not hub.REPO_ID.fullmatch(base_model):
        raise InputError(f"--base-model is {base_model}. Give a hub id, such as owner/name.")
    if (largest := SIZE.fullmatch(str(split_max_size)) and Size.parse(str(split_max_size)).in_bytes(0)) in (None, 0):
        raise InputError(f"--split-max-size is {split_max_size}. Give a size such as {LARGEST_FILE}.")
    options = Options(
        calibration=Path(calibration).absolute() if calibration else None,
        imatrix=Path(imatrix).absolute() if imatrix else None,
        overwrite=overwrite,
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
    progress = Progress(reporter)
    on_plan(planned := plans(resolved, options, chosen_types(types, reporter), outdir, progress))
    if dry_run:
        return []
    with ExitStack() as stack:
        in_order = sorted(planned, key=lambda plan: plan.folder)  # or two runs could each wait for the other
        claimed = {plan.name: _claim_folder(plan, replace_card, stack, reporter) for plan in in_order}
        planned = [claimed[plan.name] for plan in planned]
        require_disk(outdir, sum(plan.disk for plan in planned))
        progress.total, repositories = sum(len(plan.steps) for plan in planned), {}
        for plan in planned if upload else ():
            to = Destination(str(upload).replace("{name}", plan.name), branch, public or None, replace_card, overwrite)
            repositories[plan.name] = uploading.open_destination(plan, to, base_model, progress)
        executor = stack.enter_context(cluster.joined(ray)) if ray else Executor()
        executor.require_shared(outdir, [])
        stocks, refused = _read(planned, strict, stack, progress)
        executor.require_shared(outdir, [path for stock in stocks.values() for path in stock.inputs])
        rounds.make(stocks, executor, progress)
        records = {
            name: describing.describe(stock.plan, summarise(stock, base_model), replace_card, progress)
            for name, stock in stocks.items()
        }
        results = []
        for plan in planned:
            if (stock := stocks.get(plan.name)) is None:
                results.append(Released(plan.folder, None, (), dict.fromkeys(plan.types, refused[plan.name]), ()))
                continue
            repository = repositories.get(plan.name) if (record := records[plan.name]).files else None
            commit = uploading.upload(stock, record, repository, base_model) if repository else None
            repo, warnings = repository.repo if repository else None, tuple(progress.warnings)
            results.append(Released(plan.folder, record, tuple(stock.made), stock.failed, warnings, repo, commit))
    return results


def _claim_folder(plan: Plan, replace_card: bool, stack: ExitStack, reporter: Reporter) -> Plan:
    """Wait for any other release into the plan's folder, and refuse to replace a file there that isn't portkit's."""
    prepare_folder(plan.folder, "--outdir")
    waiting = partial(reporter.step, f"Waiting for another release into {plan.folder}")
    stack.enter_context(locked(f"release-{hash_inputs(str(plan.folder))[:16]}", waiting))
    recover(plan.folder)
    describing.local_rule(plan, replace_card).require_replaceable()
    plan, folder = with_earlier_run(plan), Folder(plan.folder)
    if plan.options.overwrite:
        return plan
    if plan.earlier and plan.earlier.name != plan.name:
        raise refusal(folder, RECORD, f"it describes another model, {plan.earlier.name}")
    for whole, names in plan.outputs(folder).items():
        require_replaceable(folder, whole, names)
    return plan


def _require_same_source(plan: Plan, origin: Origin) -> None:
    """Refuse to replace what `convert` wrote into the folder from another source, which is no part of a release."""
    folder, listed = Folder(plan.folder), plan.earlier.outputs if plan.earlier else {}
    for whole, names in {} if plan.options.overwrite else plan.outputs(folder).items():
        if whole not in listed and (manifest := read_manifest(folder, whole)) and not manifest.fingerprint:
            require_replaceable(folder, whole, names, origins=lambda: [origin])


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
            _require_same_source(plan, origin)
            reading = replace(reading, shared=stack.enter_context(workspace(plan.folder)))
            stocks[plan.name] = Stock(plan, reading, origin, open_runtime(None, progress))
        except PortkitError as error:
            if not planned[1:]:
                raise
            refused[plan.name] = str(error)
            progress.done += len(plan.steps)
    return stocks, refused
