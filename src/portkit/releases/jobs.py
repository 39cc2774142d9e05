"""Defines and runs a release's picklable jobs. Each saves its own files, so one failure loses no other output."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.outtypes import is_size, needs_imatrix
from portkit.conversion.source_files import blame_changed_inputs
from portkit.errors import Killed, PortkitError, first_line
from portkit.events import SILENT, Reporter
from portkit.pipeline import stages
from portkit.quantization.budget import Size
from portkit.releases.plan import ReleasePlan
from portkit.upstream.sync import ensure_tree
from portkit.wrappers.job import TooLarge

PROOF_MEMORY, CALIBRATION_MEMORY, GPTQ_MEMORY = 2 * 10**9, 4 * 10**9, 10 * 10**9  # bytes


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
        """About the peak memory in bytes."""
        if self.context.options.uses_gptq:
            return GPTQ_MEMORY
        return CALIBRATION_MEMORY if any(map(needs_imatrix, self.outtypes)) else PROOF_MEMORY


@dataclass(frozen=True)
class JobResult:
    failed: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: ReleaseJob, error: BaseException) -> "JobResult":
        return cls(dict.fromkeys(job.outtypes, error_message(error)))


def error_message(error: BaseException) -> str:
    return str(error) if isinstance(error, PortkitError) else f"{type(error).__name__}: {first_line(error)}"


def run(job: ReleaseJob, reporter: Reporter = SILENT) -> JobResult:
    """Produce the job's outputs, and return any failures. Only Killed is raised, since a retry may succeed."""
    findings, failed = job.context.findings.fresh(reporter), dict[str, str]()

    @contextmanager
    def guard(output: Artifact) -> Iterator[None]:
        try:
            with blame_changed_inputs(context.inputs):
                yield
        except (PortkitError, OSError) as error:
            if isinstance(error, Killed) or (isinstance(error, TooLarge) and error.split):
                raise
            failed[output.outtype] = error_message(error)
            findings.problems.clear()

    try:
        inputs = tuple(each.on_this_machine() for each in job.context.inputs)
        context = replace(job.context, findings=findings, tree=ensure_tree(job.context.commit, reporter), inputs=inputs)
        split = _initial_split_size(job)
        while True:
            try:
                stages.produce(_with_split_size(context, split), job.outputs, guard)
                return JobResult(failed, tuple(findings.warnings))
            except TooLarge as error:  # the converter splits by lossless size, so retry with the error's estimate
                split = min(error.split, int(0.9 * (split or 2 * error.split)))
    except Killed:
        raise
    except Exception as error:
        return JobResult.of(job, error)


def _initial_split_size(job: ReleaseJob) -> int | None:
    """Return the --split-max-size, in lossless bytes, for a target size that is too large for one file."""
    size = Size.parse(job.outtypes[0]).in_bytes(job.plan.parameters) if is_size(job.outtypes[0]) else 0
    limit = job.plan.largest_file
    return int(0.6 * limit / size * job.plan.lossless) if size > limit else None  # some shards get wider types


def _with_split_size(context: ConversionContext, size: int | None) -> ConversionContext:
    args = (*context.options.upstream_args, f"--split-max-size={size}")
    return context.with_options(upstream_args=args) if size else context
