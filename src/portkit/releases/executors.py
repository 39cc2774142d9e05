"""Who runs a release's jobs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from portkit.errors import Killed
from portkit.events import Reporter
from portkit.releases import jobs
from portkit.releases.jobs import JobResult, ReleaseJob
from portkit.releases.plan import label


class Progress(Reporter):
    """Puts the place in the whole release before whatever a job says."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter, self.total, self.done, self.doing, self.warnings = reporter, 0, 0, "", list[str]()

    def _placed(self, text: str) -> str:
        return f"[{self.done}/{self.total}] {self.doing}{text}"

    def step(self, text: str) -> None:
        self.reporter.step(self._placed(text))

    def progress(self, text: str, done: int, total: int, unit: str = "bytes") -> None:
        self.reporter.progress(self._placed(text), done, total, unit)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self.reporter.warn(text)

    def log(self, line: str) -> None:
        self.reporter.log(line)


class Executor:
    """On this machine, one job at a time: the worker processes of each use every core."""

    def require_shared(self, writable: Path, readable: Sequence[Path]) -> None:
        """That every job will find these."""

    def map(self, work: Sequence[ReleaseJob], progress: Progress) -> Iterator[tuple[ReleaseJob, JobResult]]:
        """In the order in which they end."""
        for job in work:
            progress.doing = f"{job.plan.name} {', '.join(map(label, job.outtypes))}: "
            try:
                outcome = jobs.run(job, progress)
            except Killed as error:
                outcome = JobResult.of(job, error)
            progress.doing = ""
            yield job, outcome
