"""Runs a release's jobs on this machine, and reports their progress."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from portkit.errors import Killed
from portkit.events import Reporter
from portkit.releases import jobs
from portkit.releases.jobs import JobResult, ReleaseJob
from portkit.releases.plan import label


class Progress(Reporter):
    """A reporter that prefixes each job's messages with the release's overall progress, such as [2/6]."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.total, self.done, self.job_label, self.warnings = reporter, 0, 0, "", list[str]()

    def _with_prefix(self, text: str) -> str:
        return f"[{self.done}/{self.total}] {self.job_label}{text}"

    def step(self, text: str) -> None:
        self.reporter.step(self._with_prefix(text))

    def progress(self, text: str, done: int, total: int, unit: str = "bytes") -> None:
        self.reporter.progress(self._with_prefix(text), done, total, unit)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self.reporter.warn(text)

    def log(self, line: str) -> None:
        self.reporter.log(line)


class Executor:
    """Runs jobs on this machine one at a time, because each job's worker processes use every core."""

    def require_shared(self, writable: Path, readable: Sequence[Path]) -> None:
        """Check that every job can access these paths. On a single machine there is nothing to check."""

    def map(self, work: Sequence[ReleaseJob], progress: Progress) -> Iterator[tuple[ReleaseJob, JobResult]]:
        """Run the jobs, and yield each with its result in the order in which they finish."""
        for job in work:
            progress.job_label = f"{job.plan.name} {', '.join(map(label, job.outtypes))}: "
            try:
                outcome = jobs.run(job, progress)
            except Killed as error:
                outcome = JobResult.of(job, error)
            progress.job_label = ""
            yield job, outcome
