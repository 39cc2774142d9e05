"""Runs upstream in a worker, and reports what it says and how far it has written."""

from pathlib import Path
from typing import Any

from portkit import worker
from portkit.findings import Findings
from portkit.wrappers.job import Job, Outcome

RUN = "portkit.wrappers.run:convert"


def run_upstream(job: Job, tree: Path, findings: Findings, last: bool) -> Outcome:
    done = total = 0

    def listen(kind: str, value: Any) -> None:
        nonlocal done, total
        if kind == "warn":
            findings.warn(value)
        elif kind == "log":
            findings.reporter.log(value)
        else:
            total, done = (total + value, done) if kind == "planned" else (total, done + value)
            findings.reporter.progress("Writing", min(done, total - 1), total)

    outcome: Outcome = worker.run(RUN, job, tree=tree, listen=listen, last=last, trust=job.trust_remote_code)
    if total:  # an estimate, so only now is it known to be reached
        findings.reporter.progress("Writing", total, total)
    return outcome
