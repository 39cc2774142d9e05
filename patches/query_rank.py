"""Upstream omits a DeepSeek's null `q_lora_rank`, but the runtime allows that only for a few layer counts."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, quirks, samples

KEY = "{arch}.attention.q_lora_rank"


def has_no_rank(checkpoint: Checkpoint) -> bool:
    return checkpoint.settings.get("q_lora_rank", 1) is None and not checkpoint.adapter


def write_zero(metadata: Metadata) -> None:
    if quirks.needs_query_rank(metadata.architecture, metadata.layers, metadata.get("{arch}.vocab_size", 0)):
        metadata.setdefault(KEY, 0)


def fixed(upstream: Upstream) -> bool:
    return samples.deepseek(q_lora_rank=None).convert(upstream).metadata.get(KEY) == 0


PATCH = Patch(
    status=Pending(),
    applies=has_no_rank,
    hooks=editing_settings(write_zero),
    fixed=fixed,
    after=["expert_gating"],  # the order of new keys affects the output bytes
)
