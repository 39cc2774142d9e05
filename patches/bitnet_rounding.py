"""Upstream rounds every BitNet's weights to ternary, which shrinks the scale of those that are ternary already.

transformers' BitNet rounds only as quantization_config says, and portkit's decoder has followed that.
"""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, weight


def is_transformers_bitnet(checkpoint: Checkpoint) -> bool:
    is_decoded = any(info.recipe for info in checkpoint.tensors.values())
    return checkpoint.architecture.lower() == "bitnetforcausallm" and (checkpoint.model_type == "bitnet" or is_decoded)


def leave_as_it_is(original: Original, model: Any, data: Any) -> Any:
    return data


def fixed(upstream: Upstream) -> bool:
    ternary = weight(samples.WIDTH, samples.WIDTH).round().clamp(-1, 1)
    sample = samples.family("BitNetForCausalLM", model_type="bitnet")
    written = sample.with_tensors({"model.layers.0.mlp.up_proj.weight": ternary}).convert(upstream).tensors
    return "blk.0.ffn_up.weight" in written and bool((written["blk.0.ffn_up.weight"] == ternary.numpy()).all())


PATCH = Patch(
    status=Pending(), applies=is_transformers_bitnet, hooks={"BitnetModel.weight_quant": leave_as_it_is}, fixed=fixed
)
