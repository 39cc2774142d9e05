"""Converts the source without loss and without storing it, for a function that reads its tensors."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar, cast

from portkit.checkpoint.quantization import lossless_type
from portkit.checks import SKIPPABLE, Findings
from portkit.conversion.artifact import Artifact
from portkit.conversion.context import ConversionContext
from portkit.conversion.merge import merge_adapter
from portkit.conversion.write import make_job, reporting_worker, run_converter, write
from portkit.events import WithoutWarnings
from portkit.system import worker
from portkit.system.workspace import workspace
from portkit.wrappers.job import Consumer

if TYPE_CHECKING:
    from portkit.conversion import requantizing
    from portkit.wrappers import lossless_model
else:
    requantizing = worker.module("portkit.conversion.requantizing")
    lossless_model = worker.module("portkit.wrappers.lossless_model")

T = TypeVar("T")


def _unchecked(context: ConversionContext) -> ConversionContext:
    findings = Findings(SKIPPABLE, WithoutWarnings(context.reporter))
    return replace(context.with_options(skip_checks=SKIPPABLE), findings=findings)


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
    context = _unchecked(context.with_options(outtype=outtype, pre_tokenizer=pre_tokenizer))
    if model := context.checkpoint.gguf:
        with reporting_worker(context, label) as reader:
            return cast(T, reader.run(requantizing.consume, model, consumer))
    with workspace() as scratch, ExitStack() as stack:
        if context.adapter_to_merge and context.checkpoint is context.source:
            context = replace(context, checkpoint=stack.enter_context(merge_adapter(context, scratch)))
        job = replace(
            make_job(context, outtype, scratch, scratch / "lossless.gguf", name), consumer=consumer, stores=False
        )
        return cast(T, run_converter(context, job, label=label).consumed)


def planned_headers(context: ConversionContext) -> list[bytes]:
    """Return the header of each shard of a lossless conversion. With --vocab-only, it lists no tensor."""
    outtype = lossless_type(context.checkpoint)
    if "vocab_only" not in context.flags:
        consumer = worker.bound(lossless_model.headers_of)
        return consume(context, outtype, context.options.pre_tokenizer, consumer, name=context.target.name)
    with workspace() as folder:
        (shard,) = write(_unchecked(context), Artifact(outtype, folder / "vocabulary.gguf", folder)).shards
        return [shard.path.read_bytes()]
