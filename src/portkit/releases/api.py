"""Implements `portkit.release`: plans, builds, describes and uploads the release of each target."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from portkit.checkpoint.hub import client as hub
from portkit.conversion.context import new_context
from portkit.conversion.destination import prepare_folder
from portkit.conversion.manifest import Origin
from portkit.conversion.outtypes import asks_for_calibration
from portkit.conversion.replacing import Folder, cannot_replace_error, read_manifest, require_replaceable
from portkit.conversion.target import resolve_target
from portkit.errors import InputError, PortkitError
from portkit.events import SILENT, Reporter
from portkit.options import AdapterOptions, ChatOptions, Options, PathLike, ReadingOptions, SourceOptions, takes_options
from portkit.pipeline import stages
from portkit.quantization.budget import SIZE, Size
from portkit.releases import cluster, descriptions, schedule, uploading
from portkit.releases.executors import Executor, Progress
from portkit.releases.plan import LARGEST_FILE, ReleasePlan, parse_types, plan_releases, with_earlier_run
from portkit.releases.record import RECORD, Release
from portkit.releases.repository import Destination
from portkit.releases.resume import ReleaseState
from portkit.releases.summary import summarise
from portkit.runtime.binaries import open_runtime
from portkit.system.cache import exclusive_lock
from portkit.system.files import real_path
from portkit.system.fingerprint import hash_inputs
from portkit.system.machine import require_disk
from portkit.system.workspace import recover, workspace


@dataclass(frozen=True)
class Released:
    """The result of releasing one target."""

    folder: Path
    record: Release | None  # None if the source itself was refused
    made: tuple[str, ...]  # the types that this run made; the others already existed
    failed: dict[str, str]  # the error message of each failed type
    warnings: tuple[str, ...]
    repo: str | None = None
    commit: str | None = None  # of the upload


@takes_options(
    "calibration",
    "calibration_tokens",
    "rounding",
    "imatrix",
    SourceOptions,
    "merge_lora",
    AdapterOptions,
    ChatOptions,
    "model_name",
    "license",
    "mmproj",
    "overwrite",
    "verify",
    "strict",
    "max_kl",
    ReadingOptions,
)
def release(
    *targets: PathLike,
    outdir: PathLike,
    types: str | Iterable[str] | None = None,
    calibrate: bool = True,
    base_model: str | None = None,
    split_max_size: str | int = LARGEST_FILE,
    upload: str | None = None,
    branch: str | None = None,
    public: bool = False,
    replace_card: bool = False,
    ray: str | None = None,
    dry_run: bool = False,
    on_plan: Callable[[Sequence[ReleasePlan]], None] = lambda _: None,
    reporter: Reporter = SILENT,
    **options: Any,
) -> list[Released]:
    """Convert each target to several output types, verify them, write a model card, and optionally upload them.

    Return a result for each target. A type that fails doesn't raise: it is listed in the result's `failed`.

    Args:
        targets: Ports, or checkpoints' folders or hub ids. An adapter is merged into its base.
        outdir: The release's folder. With several targets, each gets a folder in it.
        types: Output types, and sizes as for `fit`, as a list or separated by commas.
        calibrate: Quantize a text-generation model with an imatrix, also in the types that can do without one.
        base_model: The hub id that the card names as its base, if the source is a folder.
        split_max_size: The maximum size of a file. Larger outputs are split into shards.
        upload: The repository to upload to. `{name}` stands for a target's name.
        branch: The branch to upload to.
        public: Create the repository as a public one.
        replace_card: Replace a card, a Modelfile, a chart or a licence that isn't as portkit wrote it.
        ray: The address of a Ray cluster to run on, or `local` for a new one.
        dry_run: Only make the plans.
        on_plan: Called with the plans before anything is written.
        reporter: Receives progress and warnings.
    """
    chosen = Options(**options)
    if not targets or (
        targets[1:]
        and (
            chosen.source or chosen.model_name or chosen.merge_lora or base_model or (upload and "{name}" not in upload)
        )
    ):
        raise InputError(
            "Give one target or several. With several, --upload needs {name} in it, as in owner/{name}-GGUF, "
            "and --source, --merge-lora, --model-name and --base-model can't be given."
        )
    if branch and not upload:
        raise InputError("--branch is the branch to upload to. Give --upload too, or use --source-revision.")
    if base_model and not hub.REPO_ID.fullmatch(base_model):
        raise InputError(f"--base-model is {base_model}. Give a hub id, such as owner/name.")
    if (largest := SIZE.fullmatch(str(split_max_size)) and Size.parse(str(split_max_size)).in_bytes(0)) in (None, 0):
        raise InputError(f"--split-max-size is {split_max_size}. Give a size such as {LARGEST_FILE}.")
    if not calibrate and (asks_for_calibration(chosen) or chosen.imatrix):
        raise InputError("--no-calibration rules out --calibration, --imatrix and --rounding gptq. Leave it out.")
    files = {
        name: path.absolute() for name in ("calibration", "imatrix", "chat_template") if (path := getattr(chosen, name))
    }
    chosen, outdir = replace(chosen, **files), real_path(Path(outdir).expanduser())
    resolved = [resolve_target(each, chosen) for each in targets]
    progress, outtypes = Progress(reporter), parse_types(types, reporter)
    on_plan(planned := plan_releases(resolved, chosen, outtypes, outdir, largest or 0, calibrate, progress))
    if dry_run:
        return []
    with ExitStack() as stack:
        in_order = sorted(planned, key=lambda plan: plan.folder)  # a fixed lock order avoids deadlock
        locked = {plan.name: _lock_folder(plan, replace_card, stack, reporter) for plan in in_order}
        planned = [locked[plan.name] for plan in planned]
        require_disk(outdir, sum(plan.disk for plan in planned))
        progress.total, repositories = sum(len(plan.steps) for plan in planned), {}
        for plan in planned if upload else ():
            to = Destination(
                str(upload).replace("{name}", plan.name), branch, public or None, replace_card, chosen.overwrite
            )
            repositories[plan.name] = uploading.open_destination(plan, to, base_model, progress)
        planned = [
            replace(plan, destination=(repositories[plan.name].repo, branch)) if upload else plan for plan in planned
        ]
        executor = stack.enter_context(cluster.connect(ray)) if ray else Executor()
        executor.require_shared(outdir, [])
        states, refused = _prepare_sources(planned, stack, progress)
        executor.require_shared(outdir, [path for state in states.values() for path in state.inputs])
        schedule.run_rounds(states, executor, progress)
        records = {
            name: descriptions.describe(state.plan, summarise(state, base_model), replace_card, progress)
            for name, state in states.items()
        }
        results = []
        for plan in planned:
            if (state := states.get(plan.name)) is None:
                results.append(Released(plan.folder, None, (), dict.fromkeys(plan.types, refused[plan.name]), ()))
                continue
            repository = repositories.get(plan.name) if (record := records[plan.name]).files else None
            commit = uploading.upload(state, record, repository, base_model) if repository else None
            repo, warnings = repository.repo if repository else None, tuple(progress.warnings)
            results.append(Released(plan.folder, record, tuple(state.made), state.failed, warnings, repo, commit))
    return results


def _lock_folder(plan: ReleasePlan, replace_card: bool, stack: ExitStack, reporter: Reporter) -> ReleasePlan:
    """Lock the plan's folder against other releases, and refuse to replace a file there that isn't portkit's."""
    prepare_folder(plan.folder, "--outdir")
    waiting = partial(reporter.step, f"Waiting for another release into {plan.folder}")
    stack.enter_context(exclusive_lock(f"release-{hash_inputs(str(plan.folder))[:16]}", waiting))
    recover(plan.folder)
    descriptions.local_rule(plan, replace_card).require_replaceable()
    plan, folder = with_earlier_run(plan), Folder(plan.folder)
    if plan.options.overwrite:
        return plan
    if plan.earlier and plan.earlier.name != plan.name:
        raise cannot_replace_error(folder, RECORD, f"it describes another model, {plan.earlier.name}")
    for whole, names in plan.outputs(folder).items():
        require_replaceable(folder, whole, names)
    return plan


def _require_same_source(plan: ReleasePlan, origins: list[Origin]) -> None:
    """Refuse to replace a file that `convert` wrote into the folder from another source, outside any release."""
    folder, listed = Folder(plan.folder), plan.earlier.outputs if plan.earlier else {}
    for whole, names in {} if plan.options.overwrite else plan.outputs(folder).items():
        if whole not in listed and (manifest := read_manifest(folder, whole)) and not manifest.fingerprint:
            require_replaceable(folder, whole, names, origins=lambda: origins)


def _prepare_sources(
    planned: list[ReleasePlan], stack: ExitStack, progress: Progress
) -> tuple[dict[str, ReleaseState], dict[str, str]]:
    """Read, miniature-check and hash each source once. With several sources, a refused one doesn't stop the rest."""
    states, refused = {}, {}
    for plan in planned:
        try:
            # The type decides how precisely peft merges an adapter.
            options = replace(plan.options, outtype="f32" if "f32" in plan.types else "f16", imatrix=None)
            context = new_context(plan.target, options, progress)
            context = replace(context, options=context.options.without_calibration())
            context, _ = stages.prepare(context, stack, merge_in=plan.folder)
            progress.step("Hashing the source")
            _require_same_source(plan, origins := context.origins())
            shared = stack.enter_context(workspace(plan.folder))
            context = replace(context, shared=shared, measures_quality=True, ranks_quality=True)
            states[plan.name] = ReleaseState(
                plan, context, origins, open_runtime(None, progress) if options.verify else None
            )
        except PortkitError as error:
            if not planned[1:]:
                raise
            refused[plan.name] = str(error)
            progress.done += len(plan.steps)
    return states, refused
