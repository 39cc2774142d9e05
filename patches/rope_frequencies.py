"""The runtime ignores YaRN's `beta_fast`, `beta_slow` and `truncate`, and upstream drops longrope's factors."""

import math
from typing import Any

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, quirks, samples

FREQS, ORIGINAL = "rope_freqs.weight", "{arch}.rope.scaling.original_context_length"
RAMP, FACTORS = ("beta_fast", "beta_slow", "truncate"), ("long", "short")


def has_frequency_settings(checkpoint: Checkpoint) -> bool:
    ropes = (checkpoint.settings.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
    return not checkpoint.adapter and any(key in rope for rope in ropes for key in (*RAMP, "long_factor"))


def yarn_factors(metadata: Metadata, fast: float, slow: float, truncate: bool) -> list[float]:
    """Return the factor by which YaRN multiplies each RoPE frequency."""
    head = metadata["{arch}.embedding_length"] // metadata["{arch}.attention.head_count"]
    size = metadata.get("{arch}.rope.dimension_count") or metadata.get("{arch}.attention.key_length", head)
    base, factor = metadata.get("{arch}.rope.freq_base", 1e4), metadata["{arch}.rope.scaling.factor"]
    low, high = (
        size * math.log(metadata[ORIGINAL] / (turns * math.tau)) / (2 * math.log(base)) for turns in (fast, slow)
    )
    low, high = max(math.floor(low) if truncate else low, 0), min(math.ceil(high) if truncate else high, size - 1)
    ramp = (min(1, max(0, (pair - low) / max(high - low, 0.001))) for pair in range(size // 2))
    return [1 - share + share / factor for share in ramp]


def correct_yarn(metadata: Metadata, rope: dict[str, Any]) -> None:
    """Add a tensor that corrects the runtime's own YaRN ramp. The runtime divides each frequency by it."""
    fast, slow = (rope.get(key) or usual for key, usual in zip(RAMP, quirks.YARN_BETAS, strict=False))
    used = (fast, slow) if metadata.architecture in quirks.READS_YARN_BETAS else quirks.YARN_BETAS
    in_runtime = yarn_factors(metadata, *used, True)
    in_source = yarn_factors(metadata, fast, slow, rope.get("truncate", True))
    if in_runtime != in_source:
        metadata.add_vector(FREQS, [a / b for a, b in zip(in_runtime, in_source, strict=True)])


def write_frequencies(metadata: Metadata) -> None:
    from portkit.patching import reference

    name, kind = metadata.architecture, metadata.get("{arch}.rope.scaling.type")
    if metadata.shape(FREQS) or metadata.shape("rope_factors_long.weight"):
        return
    rope = reference.rope(current().checkpoint)
    if kind == rope.get("rope_type") == "yarn" and quirks.READS_ROPE_FREQS.fullmatch(name):
        correct_yarn(metadata, rope)
    elif kind == rope.get("rope_type") == "longrope" and quirks.READS_LONGROPE.fullmatch(name):
        metadata[ORIGINAL] = rope.get("original_max_position_embeddings", metadata["{arch}.context_length"])
        for each in FACTORS:
            metadata.add_vector(f"rope_factors_{each}.weight", rope[f"{each}_factor"])


def fixed(upstream: Upstream) -> bool:
    def tensors(**rope: Any) -> dict[str, Any]:
        rope |= {"factor": 2.0, "original_max_position_embeddings": 64}
        return samples.llama(rope_scaling=rope).convert(upstream).tensors

    factors = {f"{each}_factor": [2.0] * (samples.WIDTH // 4) for each in FACTORS}
    return FREQS in tensors(rope_type="yarn", beta_fast=4.0) and "rope_factors_long.weight" in tensors(
        rope_type="longrope", **factors
    )


PATCH = Patch(
    status=Pending(),
    applies=has_frequency_settings,
    hooks=editing_settings(write_frequencies),
    fixed=fixed,
    after=["required_biases"],  # the order of new tensors affects the output bytes
)
