"""The lossless conversion that a file is held against. It is streamed, and never stored."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from portkit.checkpoint import Adapter, Checkpoint
from portkit.conversion.merge import merged
from portkit.conversion.projector import as_projector
from portkit.conversion.write import make_job, run_upstream
from portkit.events import Reporter
from portkit.findings import SKIPPABLE, Findings
from portkit.intake.options import Options
from portkit.system.workspace import workspace
from portkit.upstream.sync import ensure
from portkit.upstream.tree import full_commit
from portkit.verification.tensors import Consumer, Lossless


def lossless(
    checkpoint: Checkpoint, adapter: Adapter | None, options: Options, reporter: Reporter, tree: Path
) -> Lossless:
    """`adapter` is merged first."""
    model, tower = (partial(stream, checkpoint, adapter, each, reporter) for each in (options, as_projector(options)))
    return Lossless(model, tree, projector=tower)


def stream(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    options: Options,
    reporter: Reporter,
    outtype: str,
    pre_tokenizer: str | None,
    consumer: Consumer,
) -> list[Any]:
    """No check stops it and no warning shows: what matters is how the file compares."""
    options = replace(options, outtype=outtype, pre_tokenizer=pre_tokenizer, skip_checks=SKIPPABLE)
    findings, tree = Findings(SKIPPABLE, _WithoutWarnings(reporter)), ensure(full_commit(options.upstream), reporter)
    with workspace() as scratch, ExitStack() as stack:
        if adapter:
            checkpoint = stack.enter_context(merged(checkpoint, adapter, options, findings, tree, scratch))
        job = make_job(checkpoint, options, None, scratch, scratch / "lossless.gguf")
        return list(run_upstream(replace(job, consumer=consumer), tree, findings, label="Comparing tensors").consumed)


class _WithoutWarnings(Reporter):
    def __init__(self, reporter: Reporter) -> None:
        vars(self).update(step=reporter.step, progress=reporter.progress, log=reporter.log)
