"""From a request to published files."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from portkit.conversion import calibration, destination, guards, projector, prove, publish, quantize, targets, write
from portkit.conversion import reading as reader
from portkit.conversion.artifact import Artifact, Conversion
from portkit.conversion.fit import Search, require_fittable
from portkit.conversion.hashing import Hashes, hashing, watching
from portkit.conversion.manifest import Origin
from portkit.conversion.menu import Menu
from portkit.conversion.merge import merged
from portkit.conversion.outtypes import is_size, measures_matrix
from portkit.conversion.reading import Reading
from portkit.conversion.request import Request
from portkit.events import SILENT, Reporter
from portkit.system.workspace import workspace


def run(request: Request, reporter: Reporter = SILENT) -> list[Conversion]:
    """One result for each type. Nothing is published unless all have passed."""
    with ExitStack() as stack:
        reading = read(request, stack, reporter)
        outputs = list(destination.places(reading, partial(write.guessed_type, reading)))
        hashes = [stack.enter_context(hashing(each)) for each in reading.inputs]
        has_projector = projector.is_wanted(reading.checkpoint, reading.options)
        if has_projector and (warning := projector.obstacle(reading.checkpoint, reading.options, reading.tree)):
            reading.findings.warn(warning)
            has_projector = False
        for output in outputs:
            publish.check_names(reading, output, has_projector, lambda: [each.origin(True) for each in hashes])
        reading = checked(reading, stack, outputs[0].folder)
        reading, search = calibrated(reading, stack, outputs[0].folder)
        artifacts = []
        for output in outputs:
            artifact = replace(output, folder=stack.enter_context(workspace(output.folder)))
            if has_projector:
                artifact = replace(artifact, projector=projector.write_projector(reading, artifact))
            artifacts.append(finished(reading, artifact, search, partial(_origins, hashes, reporter)))
        return [publish.publish(reading, artifact) for artifact in artifacts]


def _origins(hashes: list[Hashes], reporter: Reporter) -> list[Origin]:
    reporter.step("Hashing the source")
    return [each.origin() for each in hashes]


def finished(
    reading: Reading, artifact: Artifact, search: Search | None, origins: Callable[[], list[Origin]]
) -> Artifact:
    """Written, proven and described."""
    if search and is_size(artifact.outtype):
        artifact = search.best(artifact)
    else:
        artifact = quantize.quantize(reading, write.write(reading, artifact))
    if not artifact.shards:
        return artifact
    artifact = guards.check_loads(reading, artifact)
    hashed = origins()
    return publish.describe(reading, prove.prove(reading, artifact), hashed)


def read(request: Request, stack: ExitStack, reporter: Reporter) -> Reading:
    reading = reader.read(request, stack.enter_context(workspace()), reporter)
    stack.enter_context(watching(reading.inputs))
    return reading


def checked(reading: Reading, stack: ExitStack, folder: Path) -> Reading:
    """After the runtime has had its say on the architecture, and with any adapter merged."""
    guards.self_check(reading)
    if reading.request.base:
        reading = replace(reading, adapted=targets.adapted(reading))
    if adapter := reading.merging:
        merge = merged(reading.source, adapter, reading.options, reading.findings, reading.tree, folder)
        reading = replace(reading, checkpoint=stack.enter_context(merge))
    return reading


def calibrated(reading: Reading, stack: ExitStack, folder: Path) -> tuple[Reading, Search | None]:
    """With an importance matrix if one is asked for or needed, and a search if a size is."""
    options, outtypes = reading.options, reading.request.outtypes
    sizes = [each for each in outtypes if is_size(each) and not options.plan]
    measures = measures_matrix(outtypes, options)
    if not (sizes or measures) or "dry_run" in options.asked:
        return reading, None
    with ExitStack() as lossless:
        prepared = lossless.enter_context(calibration.prepared(reading, folder))
        reading = reading.with_options(single_use=False)
        for size in sizes:  # before the long work
            require_fittable(reading, prepared)
            Menu.of(reading, prepared).limit(size)
        if measures:
            matrix = calibration.importance_matrix(prepared, reading)
            matrix = matrix.rename(stack.enter_context(workspace(folder)) / matrix.name)
            reading = replace(reading.with_options(imatrix=matrix), measured_matrix=True)
        if sizes:
            stack.push(lossless.pop_all())
        return reading, Search(reading, prepared, Menu.of(reading, prepared)) if sizes else None
