"""From a request to published files."""

from contextlib import ExitStack
from dataclasses import replace

from portkit.conversion import destination, guards, projector, prove, publish, quantize, targets, write
from portkit.conversion.artifact import Artifact, Conversion
from portkit.conversion.hashing import hashing
from portkit.conversion.merge import merged
from portkit.conversion.reading import read
from portkit.conversion.request import Request
from portkit.events import SILENT, Reporter
from portkit.system.workspace import workspace


def run(request: Request, reporter: Reporter = SILENT) -> list[Conversion]:
    """One result for each type. Nothing is published unless all have passed."""
    with ExitStack() as stack:
        reading = read(request, stack.enter_context(workspace()), reporter)
        places = list(destination.places(reading))
        hashes = [stack.enter_context(hashing(each)) for each in reading.inputs]
        guards.self_check(reading)
        if request.base:
            reading = replace(reading, adapted=targets.adapted(reading))
        if adapter := reading.merging:
            merge = merged(
                reading.source, adapter, reading.options, reading.findings, reading.tree, places[0][1].parent
            )
            reading = replace(reading, checkpoint=stack.enter_context(merge))
        artifacts, has_projector = [], projector.is_wanted(reading.checkpoint, reading.options)
        if has_projector and (warning := projector.obstacle(reading.checkpoint, reading.options, reading.tree)):
            reading.findings.warn(warning)
            has_projector = False
        for outtype, place in places:
            artifact = Artifact(outtype, place, stack.enter_context(workspace(place.parent)))
            if has_projector:
                artifact = replace(artifact, projector=projector.write_projector(reading, artifact))
            artifact = write.write(reading, artifact)
            if artifact.shards:
                artifact = quantize.quantize(reading, artifact)
                artifact = guards.check_loads(reading, artifact)
                reporter.step("Hashing the source")
                origins = [each.origin() for each in hashes]
                artifact = prove.prove(reading, artifact)
                artifact = publish.describe(reading, artifact, origins)
            artifacts.append(artifact)
        return [publish.publish(reading, artifact) for artifact in artifacts]
