"""Streams a lossless conversion of the source, without storing it, so that a file can be compared with it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from portkit.checks import SKIPPABLE, Findings
from portkit.conversion.context import ConversionContext
from portkit.conversion.merge import merge_adapter
from portkit.conversion.write import make_job, run_converter
from portkit.events import WithoutWarnings
from portkit.system.workspace import workspace

T = TypeVar("T")
Consumer = Callable[[Iterator[memoryview]], T]


def stream(context: ConversionContext, outtype: str, pre_tokenizer: str | None, consumer: Consumer[T]) -> list[T]:
    """Convert the source, and call `consumer` in the worker on each shard's bytes. Return what it returns for each.

    Skippable checks are skipped and warnings are hidden, because only the comparison matters here.
    """
    context = context.with_options(outtype=outtype, pre_tokenizer=pre_tokenizer, skip_checks=SKIPPABLE)
    context = replace(context, findings=Findings(SKIPPABLE, WithoutWarnings(context.reporter)))
    with workspace() as scratch, ExitStack() as stack:
        if context.adapter_to_merge and context.checkpoint is context.source:
            context = replace(context, checkpoint=stack.enter_context(merge_adapter(context, scratch)))
        job = replace(make_job(context, outtype, scratch, scratch / "lossless.gguf"), consumer=consumer)
        return list(run_converter(context, job, label="Comparing tensors").consumed)
