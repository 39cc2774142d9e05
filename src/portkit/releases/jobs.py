"""A release's work, in parts that pickle. Each publishes its own files, so that no failure loses another's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from portkit.conversion import calibration, pipeline, projector, prove, publish
from portkit.conversion.artifact import Artifact
from portkit.conversion.fit import Search, require_fittable
from portkit.conversion.hashing import watching
from portkit.conversion.manifest import Origin
from portkit.conversion.menu import Menu
from portkit.conversion.outtypes import is_size
from portkit.conversion.quantize import link_finished
from portkit.conversion.reading import Reading
from portkit.conversion.request import Request
from portkit.errors import ConversionError, Killed, PortkitError, first_line
from portkit.events import SILENT, Reporter
from portkit.findings import FAILED, NOT_RUN, Verdict
from portkit.fitting.budget import Size
from portkit.gguf_file.imatrix import ImatrixFile
from portkit.releases.plan import MATRIX, PROJECTOR, Plan
from portkit.system import workspace as workspaces
from portkit.system.files import for_links
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure
from portkit.verification.tasks.vision import check_projector
from portkit.wrappers.job import TooLarge


@dataclass(frozen=True)
class Job:
    request: Request  # its types may also be MATRIX or PROJECTOR
    plan: Plan
    reading: Reading  # made once for the source, as is its origin
    origin: Origin
    fingerprints: dict[str, str]  # by type
    model: Path | None = None  # a finished file, to run the projector with

    @property
    def memory(self) -> int:
        """Proving holds the lossless model and transformers' reference, both in float32."""
        return 10**9 + 8 * self.plan.parameters


@dataclass(frozen=True)
class Outcome:
    failed: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: Job, error: BaseException) -> "Outcome":
        return cls(dict.fromkeys(job.request.outtypes, reason(error)))


def reason(error: BaseException) -> str:
    return str(error) if isinstance(error, PortkitError) else f"{type(error).__name__}: {first_line(error)}"


def run(job: Job, reporter: Reporter = SILENT) -> Outcome:
    """It raises only Killed, which may pass on another try."""
    findings, failed = job.reading.findings.fresh(reporter), {}
    try:
        inputs = tuple(each.here() for each in job.reading.inputs)
        tree = ensure(job.reading.commit, reporter)
        reading = replace(job.reading, request=job.request, findings=findings, tree=tree, inputs=inputs)
        with ExitStack() as stack:
            for outtype, make in _makers(job, reading, stack):
                try:
                    with watching(inputs), workspace(job.plan.folder) as folder:
                        make(folder)
                except (PortkitError, OSError) as error:
                    if isinstance(error, Killed):
                        raise
                    failed[outtype] = reason(error)
                    findings.problems.clear()
    except Killed:
        raise
    except Exception as error:
        return Outcome.of(job, error)
    return Outcome(failed, tuple(findings.warnings))


def _makers(job: Job, reading: Reading, stack: ExitStack) -> Iterator[tuple[str, Callable[[Path], None]]]:
    if not is_size(first := job.request.outtypes[0]):
        yield first, partial({MATRIX: _matrix, PROJECTOR: _projector}.get(first, _model), job, reading)
        return
    most, plan = reading.options.largest_file or 0, job.plan
    reading = reading.with_options(largest_file=None)  # the search's trials are larger than its result
    if (size := Size.parse(first).in_bytes(plan.parameters)) > most:
        reading = _split(reading, int(0.6 * most / size * plan.lossless))  # a plan is wider in some shards
    prepared = stack.enter_context(calibration.prepared(reading, plan.folder))
    require_fittable(reading, prepared)
    menu = Menu.of(reading, prepared)
    search = cache(partial(Search, reading, prepared, menu))

    def fit(outtype: str, folder: Path) -> None:
        menu.limit(outtype)
        _publish(job, reading, Artifact(outtype, plan.path(outtype), folder), search())

    yield from ((outtype, partial(fit, outtype)) for outtype in job.request.outtypes)


def _origins(job: Job, reading: Reading) -> list[Origin]:
    for each in reading.inputs:
        each.require_unchanged()
    return [job.origin]


def _publish(job: Job, reading: Reading, artifact: Artifact, search: Search | None = None) -> None:
    reading = replace(reading, fingerprint=job.fingerprints[artifact.outtype])
    artifact = pipeline.finished(reading, artifact, search, partial(_origins, job, reading))
    if max(shard.scan.size for shard in artifact.shards) > (job.request.options.largest_file or 0):
        raise ConversionError("A shard came out larger than a file may be. Raise --split-max-size.")
    publish.publish(reading, artifact)


def _split(reading: Reading, size: int) -> Reading:
    return reading.with_options(upstream_args=(*reading.options.upstream_args, f"--split-max-size={size}"))


def _model(job: Job, reading: Reading, folder: Path) -> None:
    """Upstream splits by the lossless size, so the size to ask for follows from the plan that came out too large."""
    outtype, attempt, last = str(reading.options.outtype), reading, None
    while True:
        try:
            return _publish(job, attempt, Artifact(outtype, job.plan.path(outtype), folder))
        except TooLarge as error:
            if not error.split:
                raise
            attempt = _split(reading, last := min(error.split, int(0.9 * (last or 2 * error.split))))


def _matrix(job: Job, reading: Reading, folder: Path) -> None:
    given, name = job.plan.options.imatrix, job.plan.path(MATRIX).name
    if given:
        ImatrixFile.read(given).copy_without_paths(folder / name)
    else:
        with calibration.prepared(reading.with_options(largest_file=None), job.plan.folder) as prepared:
            calibration.importance_matrix(prepared, reading).replace(folder / name)
    reading = replace(reading, fingerprint=job.fingerprints[MATRIX])
    manifest = publish.imatrix_manifest(reading, folder / name, name, _origins(job, reading), given=bool(given))
    (folder / "manifest").write_bytes(manifest.encode())
    workspaces.publish(folder, {name: name, "manifest": job.plan.manifest(MATRIX).name})


def _projector(job: Job, reading: Reading, folder: Path) -> None:
    assert job.model
    reading = replace(reading.with_options(outtype="f16", largest_file=None), fingerprint=job.fingerprints[PROJECTOR])
    artifact = projector.write_projector(reading, Artifact("f16", job.plan.path("f16"), folder))
    trial, standard = prove.trial_and_standard(reading)
    with workspace(for_links(folder)) as scratch:
        path = link_finished(artifact.shards, scratch)
        checks = list(check_projector(job.model, path, trial.runtime, standard, scratch, {}))
    if faults := [each for each in checks if each.status == FAILED or (job.request.strict and each.status == NOT_RUN)]:
        raise ConversionError("\n".join(f"{each.name}: {each.reason}" for each in faults))
    ran = {name: verdict for name, verdict in artifact.checks.items() if name in ("shapes", "values")}
    artifact = replace(artifact, checks=ran | {each.name: Verdict(each.status, each.reason) for each in checks})
    reading = replace(reading, request=replace(reading.request, options=projector.as_projector(reading.options)))
    publish.publish(reading, publish.describe(reading, artifact, _origins(job, reading)))
