"""Upstream omits YaRN's and longrope's `attention_factor` and `mscale` from the runtime's scale for q and k."""

import math
from typing import Any

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, samples

KEY, LOG_MULTIPLIER = "{arch}.rope.scaling.attn_factor", "{arch}.rope.scaling.yarn_log_multiplier"


def may_set_magnitude(checkpoint: Checkpoint) -> bool:
    ropes = (checkpoint.settings.get(key) or {} for key in ("rope_parameters", "rope_scaling"))
    stated = any(key in rope for rope in ropes for key in ("attention_factor", "mscale", "long_factor"))
    # With latent attention the runtime also scales the part of a head that doesn't rotate.
    return stated and not checkpoint.adapter and "kv_lora_rank" not in checkpoint.settings


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def yarn_correction(metadata: Metadata, rope: dict[str, Any]) -> float:
    """Return transformers' YaRN attention factor divided by the one that the runtime applies by itself."""
    factor = metadata["{arch}.rope.scaling.factor"]
    wanted = yarn_mscale(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = yarn_mscale(factor, rope["mscale"]) / yarn_mscale(factor, rope["mscale_all_dim"])
    divisor = metadata.get(LOG_MULTIPLIER, 0) if metadata.architecture == "mistral3" else 0
    return float(rope.get("attention_factor") or wanted) * yarn_mscale(factor, divisor) / yarn_mscale(factor)


def longrope_factor(metadata: Metadata, rope: dict[str, Any]) -> float:
    original = metadata["{arch}.rope.scaling.original_context_length"]
    factor = rope.get("factor") or metadata["{arch}.context_length"] / original
    return float(rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))


def write_magnitude(metadata: Metadata) -> None:
    from portkit.patching import reference

    rope = reference.rope(current().checkpoint)
    if rope.get("rope_type") == metadata.get("{arch}.rope.scaling.type") == "yarn" and KEY not in metadata:
        wanted = yarn_correction(metadata, rope)
    elif (
        rope.get("rope_type") == "longrope" and metadata.shape("rope_factors_long.weight") and "long_mscale" not in rope
    ):
        if "{arch}.rope.scaling.original_context_length" not in metadata:
            return
        wanted = longrope_factor(metadata, rope)
    else:
        return
    if not math.isclose(wanted, metadata.get(KEY, 1.0), rel_tol=1e-4):  # a config may state the usual value, rounded
        metadata[KEY] = wanted


def fixed(upstream: Upstream) -> bool:
    def writes(wanted: float, **rope: Any) -> bool:
        rope |= {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
        written = samples.llama(rope_scaling=rope).convert(upstream).metadata.get(KEY, 0)
        return math.isclose(written * yarn_mscale(2), wanted, rel_tol=1e-4)

    return writes(1.5, attention_factor=1.5) and writes(1.0, mscale=1.0, mscale_all_dim=1.0)


PATCH = Patch(
    status=Pending(),
    applies=may_set_magnitude,
    hooks=editing_settings(write_magnitude),
    fixed=fixed,
    after=["final_softcap", "rope_frequencies"],  # one adds a key, and the other longrope's tensors
)
