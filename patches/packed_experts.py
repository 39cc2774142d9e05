"""Upstream transposes Qwen3-VL's packed experts, which transformers 5 may have saved already transposed."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside, weight

PACKED = ("mlp.experts.down_proj", "mlp.experts.gate_up_proj")


def has_outputs_first(checkpoint: Checkpoint) -> bool:
    """Detect (experts, outputs, inputs) order from both projections, since one may be square but never both."""
    width = checkpoint.settings.get("hidden_size")
    shapes = [
        (name.endswith(PACKED[0]), info.shape) for name, info in checkpoint.tensors.items() if name.endswith(PACKED)
    ]
    wrong = (shape[-1 if is_down else -2] != width for is_down, shape in shapes if len(shape) == 3)
    return checkpoint.architecture.startswith("Qwen3VLMoe") and not checkpoint.adapter and any(wrong)


def transpose(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    if not name.endswith(PACKED):
        stand_aside()
    return original(data.permute(0, 2, 1) if name.endswith(PACKED) else data, name, bid)


def fixed(upstream: Upstream) -> bool:
    shape = (samples.EXPERTS, samples.WIDTH, 32)
    sample = samples.llama().with_config(architectures=["Qwen3VLMoeForConditionalGeneration"], model_type="trial")
    written = sample.with_tensors({f"model.layers.0.{PACKED[0]}": weight(*shape)}).convert(upstream).tensors
    return "blk.0.ffn_down_exps.weight" in written and tuple(written["blk.0.ffn_down_exps.weight"].shape) == shape


PATCH = Patch(
    status=Pending(), applies=has_outputs_first, hooks={"Qwen3VLMoeTextModel.modify_tensors": transpose}, fixed=fixed
)
