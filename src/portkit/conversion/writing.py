"""Runs the worker, and follows the files that it writes: hashing, checking and flushing them as they grow."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checks.output import Scan, scan
from portkit.conversion.job import Job, Outcome, PlannedFile
from portkit.errors import ConversionError
from portkit.findings import Findings
from portkit.workspace import flush

RUN = "portkit.wrappers.run:convert"


class _Abandoned(Exception):
    pass


class _Follower:
    def __init__(self, findings: Findings, pool: ThreadPoolExecutor) -> None:
        self.findings, self.pool = findings, pool
        self.written, self.abandoned = threading.Event(), False
        self.scans: list[Future[list[Scan]]] = []
        self.flushing: list[Future[None]] = []
        self.done = self.total = 0

    def listen(self, kind: str, value: Any) -> None:
        if kind == "warn":
            self.findings.warn(value)
        elif kind == "log":
            self.findings.reporter.log(value)
        elif kind == "writing":
            self.total += sum(file.size() for file in value)
            self.scans.append(self.pool.submit(self._scan, value))
            self.flushing.append(self.pool.submit(self._flush, value))

    def _advance(self, count: int) -> None:
        if self.abandoned:
            raise _Abandoned
        self.done += count
        self.findings.reporter.progress("Writing", min(self.done, self.total), self.total)

    def _scan(self, plan: Sequence[PlannedFile]) -> list[Scan]:
        scans = [scan(file.path, self.written, self._advance) for file in plan]
        self._advance(self.total)
        return scans

    def _flush(self, plan: Sequence[PlannedFile]) -> None:
        """So that the disk works all along, and not only at the end."""
        while not self.written.wait(0.5):
            for file in plan:
                flush(file.path)


def run_upstream(job: Job, tree: Path, findings: Findings, last: bool) -> tuple[Outcome, list[Scan]]:
    with ThreadPoolExecutor(2) as pool:
        follower = _Follower(findings, pool)
        try:
            outcome: Outcome = worker.run(RUN, job, tree=tree, listen=follower.listen, last=last)
            follower.written.set()
            for flushing in follower.flushing:
                flushing.result()
            scans = [found for future in follower.scans for found in future.result()]
            for file, found in zip(outcome.plan, scans, strict=False):
                if file.path.stat().st_size != found.size:
                    raise ConversionError(
                        f"{file.path.name} is longer than its header says. Report this with --verbose."
                    )
            return outcome, scans
        finally:
            follower.abandoned = True
            follower.written.set()
