"""Merges an adapter for `--merge-lora`. Plain LoRA pairs are added as weights are read; peft merges other kinds."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.adapter import is_activated, is_plain
from portkit.checkpoint.merging import with_pairs, with_replicated_layers
from portkit.checkpoint.quantization import can_decode, decoded, quantized_modules, upstream_reads
from portkit.checkpoint.read import read_settings, with_weights
from portkit.checkpoint.source import open_source
from portkit.checkpoint.staging import stage
from portkit.checkpoint.tuning import with_adapters_tokenizer
from portkit.checkpoint.validation.structure import check_tensors
from portkit.conversion.context import ConversionContext
from portkit.errors import InputError
from portkit.system import worker
from portkit.system.machine import require_disk
from portkit.system.workspace import workspace

if TYPE_CHECKING:
    from portkit.reference import lora_pairs, merging
else:
    lora_pairs = worker.module("portkit.reference.lora_pairs")
    merging = worker.module("portkit.reference.merging")

REWRITTEN = ("config.json", "hf_quant_config.json")


@contextmanager
def merge_adapter(context: ConversionContext, parent: Path) -> Iterator[Checkpoint]:
    """Yield the merged checkpoint. peft saves under `parent`, because the system's temp folder is often small."""
    base, adapter, options, findings = context.source, context.adapter_to_merge, context.options, context.findings
    assert adapter
    if is_activated(adapter):
        raise InputError(
            "This aLoRA applies only after its invocation, and a merge would apply it everywhere. "
            "Convert it with `portkit convert-lora`; llama-server then switches it on at the right token."
        )
    base, exact, trust = with_adapters_tokenizer(base, adapter), options.outtype == "f32", options.trust_remote_code
    base, adapter = with_replicated_layers(base, adapter)
    floats = decoded(base)
    if is_plain(adapter) and (not floats.derived or can_decode(base)):
        findings.reporter.step("Merging the adapter's pairs into the weights as they are read")
        if pairs := context.worker().run(lora_pairs.plan, floats, adapter):
            modules = quantized_modules(base).values()
            stays_packed = all(each.scheme == "MXFP4" and each.name not in pairs for each in modules)
            checkpoint = with_pairs(base if stays_packed and upstream_reads(base) else floats, pairs)
            check_tensors(checkpoint, findings)
            findings.raise_problems()
            yield checkpoint
            return
    if options.stream:
        raise InputError("peft has to merge this adapter, and needs the weights on disk for it. Leave out --stream.")
    require_disk(parent, 4 * sum(tensor.count for tensor in floats.tensors.values()))
    with workspace(parent) as scratch:
        kept = {name: path for name, path in base.files.items() if name not in REWRITTEN}
        texts = {name: text for name, text in base.texts.items() if name not in REWRITTEN}
        folder = stage(replace(base, weights={}, files=kept, texts=texts, derived=False), scratch / "merged", trust)
        findings.reporter.step("Merging the adapter with peft")
        context.worker(lambda _, text: findings.warn(text)).run(merging.merge, base, adapter, folder, trust, exact)
        checkpoint = with_weights(read_settings(open_source(folder), findings, code=trust), findings)
        check_tensors(checkpoint, findings)
        findings.raise_problems()
        yield checkpoint
