"""A release's work, in parts that pickle. Each publishes its own files, so that no failure loses another's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.outtypes import is_size
from portkit.conversion.source_files import watching
from portkit.errors import Killed, PortkitError, first_line
from portkit.events import SILENT, Reporter
from portkit.pipeline import stages
from portkit.quantization.budget import Size
from portkit.releases.plan import ReleasePlan
from portkit.upstream.sync import ensure_tree
from portkit.wrappers.job import TooLarge


@dataclass(frozen=True)
class ReleaseJob:
    plan: ReleasePlan
    context: ConversionContext  # prepared once for the source, with the options of these outputs
    outputs: list[Artifact]

    @property
    def outtypes(self) -> list[str]:
        return [output.outtype for output in self.outputs]

    @property
    def memory(self) -> int:
        """Proving holds the lossless model and transformers' reference, both in float32."""
        return 10**9 + 8 * self.plan.parameters


@dataclass(frozen=True)
class JobResult:
    failed: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: ReleaseJob, error: BaseException) -> "JobResult":
        return cls(dict.fromkeys(job.outtypes, reason(error)))


def reason(error: BaseException) -> str:
    return str(error) if isinstance(error, PortkitError) else f"{type(error).__name__}: {first_line(error)}"


def run(job: ReleaseJob, reporter: Reporter = SILENT) -> JobResult:
    """Make the job's outputs. It raises only Killed, which may pass on another try."""
    findings, failed = job.context.findings.fresh(reporter), dict[str, str]()

    @contextmanager
    def guard(output: Artifact) -> Iterator[None]:
        try:
            with watching(context.inputs):
                yield
        except (PortkitError, OSError) as error:
            if isinstance(error, Killed) or (isinstance(error, TooLarge) and error.split):
                raise
            failed[output.outtype] = reason(error)
            findings.problems.clear()

    try:
        inputs = tuple(each.on_this_machine() for each in job.context.inputs)
        context = replace(job.context, findings=findings, tree=ensure_tree(job.context.commit, reporter), inputs=inputs)
        split = _first_split(job)
        while True:
            try:
                stages.produce(_split_at(context, split), job.outputs, guard)
                return JobResult(failed, tuple(findings.warnings))
            except TooLarge as error:  # the converter splits by the lossless size, so the plan says what to ask for
                split = min(error.split, int(0.9 * (split or 2 * error.split)))
    except Killed:
        raise
    except Exception as error:
        return JobResult.of(job, error)


def _first_split(job: ReleaseJob) -> int | None:
    """Return the lossless size at which to split a fitted size that is too large for one file."""
    size = Size.parse(job.outtypes[0]).in_bytes(job.plan.parameters) if is_size(job.outtypes[0]) else 0
    most = job.plan.largest_file
    return int(0.6 * most / size * job.plan.lossless) if size > most else None  # a plan is wider in some shards


def _split_at(context: ConversionContext, size: int | None) -> ConversionContext:
    words = (*context.options.upstream_args, f"--split-max-size={size}")
    return context.with_options(upstream_args=words) if size else context
