"""Schedules a release's remaining jobs in three rounds: the imatrix, the models, and the projector."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from portkit.conversion import projector
from portkit.conversion.artifact import Artifact
from portkit.conversion.outtypes import IMATRIX, PROJECTOR, is_size
from portkit.errors import PortkitError
from portkit.quantization.budget import Size
from portkit.releases.executors import Executor, Progress
from portkit.releases.jobs import ReleaseJob
from portkit.releases.plan import label
from portkit.releases.resume import ReleaseState


def run_rounds(states: dict[str, ReleaseState], executor: Executor, progress: Progress) -> None:
    for round_ in (_imatrix_job, _model_jobs, _projector_job):
        _run_jobs([job for state in states.values() for job in round_(state, progress)], states, executor, progress)


def _job(state: ReleaseState, *outtypes: str, model: Path | None = None) -> ReleaseJob:
    plan, context = state.plan, state.context
    options = replace(state.options_for(outtypes[0]), upstream_args=context.options.upstream_args)
    context = replace(context, options=options, findings=context.findings.fresh(), largest_file=plan.largest_file)

    def output(outtype: str) -> Artifact:
        path = plan.path("f16" if outtype == PROJECTOR else outtype)  # a projector is named after its model
        return Artifact(outtype, path, plan.folder, runs_with=model, fingerprint=state.fingerprint(outtype))

    return ReleaseJob(plan, context, list(map(output, outtypes)))


def _imatrix_job(state: ReleaseState, progress: Progress) -> Iterator[ReleaseJob]:
    if state.plan.makes(IMATRIX) and state.imatrix_manifest():
        progress.done += 1
    elif state.plan.makes(IMATRIX):
        yield _job(state, IMATRIX)


def _model_jobs(state: ReleaseState, progress: Progress) -> Iterator[ReleaseJob]:
    """Yield a job for each missing or stale type, and a single job for all target sizes that can share a search."""
    if IMATRIX in state.failed and state.plan.calibrates:
        _go_on_without_calibration(state, progress)
    plan, pending = state.plan, []
    for outtype in plan.types:
        if IMATRIX in state.failed and plan.uses_imatrix(outtype):
            state.failed[outtype] = "Its importance matrix couldn't be made."
        elif not state.manifest(outtype):
            pending.append(outtype)
    progress.done += len(plan.types) - len(pending)
    sizes = [each for each in pending if is_size(each) and not plan.options_for(each).type_flags]
    sizes = [each for each in sizes if Size.parse(each).in_bytes(plan.parameters) <= plan.largest_file]
    yield from (_job(state, each) for each in pending if each not in sizes)
    yield from [_job(state, *sizes)] if sizes else []


def _go_on_without_calibration(state: ReleaseState, progress: Progress) -> None:
    """Make the types without an imatrix, if the one that failed was neither asked for nor needed."""
    plan = replace(state.plan, calibrates=False)
    if not any(map(plan.uses_imatrix, plan.types)):
        state.plan = plan
        progress.warn(f"The files are made without an imatrix, and the card says so. {state.failed.pop(IMATRIX)}")


def _projector_job(state: ReleaseState, progress: Progress) -> Iterator[ReleaseJob]:
    plan, context = state.plan, state.context
    if not plan.makes(PROJECTOR):
        return
    model = next(filter(None, (state.manifest(each) for each in plan.types if each not in state.failed)), None)
    if not model or state.manifest(PROJECTOR):
        progress.done += 1
        return
    try:
        projector.require_convertible(context)
        yield _job(state, PROJECTOR, model=plan.folder / model.outputs[0].file)
    except PortkitError as error:
        state.failed[PROJECTOR] = str(error)


def _run_jobs(work: list[ReleaseJob], states: dict[str, ReleaseState], executor: Executor, progress: Progress) -> None:
    for job, outcome in executor.map(work, progress):
        state = states[job.plan.name]
        for warning in outcome.warnings:
            progress.warn(warning)
        for outtype in job.outtypes:
            progress.done += 1
            # A job that died may have saved some of its files first.
            if outtype in outcome.failed and not (is_size(outtype) and state.manifest(outtype)):
                state.failed[outtype] = outcome.failed[outtype]
                progress.step(f"{job.plan.name} {label(outtype)} failed")
            else:
                state.made.append(outtype)
                progress.step(f"{job.plan.name} {label(outtype)} is done")
