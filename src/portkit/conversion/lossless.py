"""Converts the source without loss and without storing it, for a function that reads its tensors."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar, cast

from portkit.checks import SKIPPABLE, Findings
from portkit.conversion.context import ConversionContext
from portkit.conversion.merge import merge_adapter
from portkit.conversion.write import make_job, run_converter
from portkit.events import WithoutWarnings
from portkit.system.workspace import workspace
from portkit.wrappers.job import Consumer

T = TypeVar("T")


def consume(
    context: ConversionContext,
    outtype: str,
    pre_tokenizer: str | None,
    consumer: Consumer[T],
    label: str = "Reading",
    name: str | None = None,
) -> T:
    """Have the converter plan its output, and call `consumer` on it in the worker. `label` names its progress.

    `name` is the model's, for the metadata. Skippable checks are skipped and warnings are hidden, because only the
    values matter here.
    """
    context = context.with_options(outtype=outtype, pre_tokenizer=pre_tokenizer, skip_checks=SKIPPABLE)
    context = replace(context, findings=Findings(SKIPPABLE, WithoutWarnings(context.reporter)))
    with workspace() as scratch, ExitStack() as stack:
        if context.adapter_to_merge and context.checkpoint is context.source:
            context = replace(context, checkpoint=stack.enter_context(merge_adapter(context, scratch)))
        job = replace(
            make_job(context, outtype, scratch, scratch / "lossless.gguf", name), consumer=consumer, stores=False
        )
        return cast(T, run_converter(context, job, label=label).consumed)
