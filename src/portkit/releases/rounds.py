"""The jobs that are still to do, in three rounds: the matrix, the models, and the projector."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from portkit.conversion import projector
from portkit.conversion.outtypes import is_size
from portkit.errors import PortkitError
from portkit.fitting.budget import Size
from portkit.releases.executors import Executor, Progress
from portkit.releases.jobs import Job
from portkit.releases.plan import MATRIX, PROJECTOR, label
from portkit.releases.stock import Stock


def make(stocks: dict[str, Stock], executor: Executor, progress: Progress) -> None:
    for round_ in (_matrix_job, _model_jobs, _projector_job):
        _run([job for stock in stocks.values() for job in round_(stock, progress)], stocks, executor, progress)


def _job(stock: Stock, outtype: str, *more: str, model: Path | None = None) -> Job:
    plan, reading = stock.plan, stock.reading
    guided = outtype not in (MATRIX, PROJECTOR) and plan.is_guided(outtype)
    options = replace(
        plan.options_for(outtype), imatrix=plan.path(MATRIX) if guided else None, asked=reading.options.asked
    )
    request = replace(reading.request, options=options, more_types=more)
    fingerprints = {each: stock.fingerprint(each) for each in request.outtypes}
    return Job(request, plan, replace(reading, findings=reading.findings.fresh()), stock.origin, fingerprints, model)


def _matrix_job(stock: Stock, progress: Progress) -> Iterator[Job]:
    if stock.plan.makes(MATRIX) and stock.matrix():
        progress.done += 1
    elif stock.plan.makes(MATRIX):
        yield _job(stock, MATRIX)


def _model_jobs(stock: Stock, progress: Progress) -> Iterator[Job]:
    """One for each type, and one for all the sizes that can share a search."""
    plan, wanted = stock.plan, []
    for outtype in plan.types:
        if MATRIX in stock.failed and plan.is_guided(outtype):
            stock.failed[outtype] = "Its importance matrix couldn't be made."
        elif not stock.manifest(outtype):
            wanted.append(outtype)
    progress.done += len(plan.types) - len(wanted)
    sizes = [each for each in wanted if is_size(each) and not plan.options_for(each).type_flags]
    sizes = [each for each in sizes if Size.parse(each).in_bytes(plan.parameters) <= (plan.options.largest_file or 0)]
    yield from (_job(stock, each) for each in wanted if each not in sizes)
    yield from [_job(stock, *sizes)] if sizes else []


def _projector_job(stock: Stock, progress: Progress) -> Iterator[Job]:
    plan, reading = stock.plan, stock.reading
    if not plan.makes(PROJECTOR):
        return
    model = next(filter(None, (stock.manifest(each) for each in plan.types if each not in stock.failed)), None)
    if not model or stock.manifest(PROJECTOR):
        progress.done += 1
        return
    try:
        if warning := projector.obstacle(reading.checkpoint, reading.options, reading.tree):
            progress.warn(warning)
    except PortkitError as error:
        warning = stock.failed[PROJECTOR] = str(error)
    yield from [] if warning else [_job(stock, PROJECTOR, model=plan.folder / model.outputs[0].file)]


def _run(work: list[Job], stocks: dict[str, Stock], executor: Executor, progress: Progress) -> None:
    for job, outcome in executor.map(work, progress):
        stock = stocks[job.plan.name]
        for warning in outcome.warnings:
            progress.warn(warning)
        for outtype in job.request.outtypes:
            progress.done += 1
            # A job that was lost may have published some of its files first.
            if outtype in outcome.failed and not (is_size(outtype) and stock.manifest(outtype)):
                stock.failed[outtype] = outcome.failed[outtype]
                progress.step(f"{job.plan.name} {label(outtype)} failed")
            else:
                stock.made.append(outtype)
                progress.step(f"{job.plan.name} {label(outtype)} is done")
