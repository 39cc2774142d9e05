"""Upstream transposes GPT-2's Conv1D weights, and also an adapter's LoRA matrices, which need no transposing."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, current, editing_adapter, pairs, samples

TRANSPOSED = (".c_attn", ".c_proj", ".c_fc")


def adapts_gpt2(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.adapter) and checkpoint.model_type == "gpt2"


def transpose_beforehand(tensors: dict[str, Any]) -> dict[str, Any]:
    adapter = current().checkpoint.adapter
    assert adapter
    for module, pair in pairs(adapter).items():
        if module.endswith(TRANSPOSED):
            tensors[pair["A"]], tensors[pair["B"]] = tensors[pair["B"]].T, tensors[pair["A"]].T
    return tensors


def fixed(upstream: Upstream) -> bool:
    tensors = {"attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
    shapes = {f"transformer.h.0.{module}": (samples.WIDTH, samples.WIDTH) for module in tensors}
    sample = samples.gpt2().adapted(shapes, fan_in_fan_out=True)
    result = sample.convert(upstream)
    return all(
        result.adds(f"blk.0.{tensors[module]}", sample.change(f"transformer.h.0.{module}")) for module in tensors
    )


PATCH = Patch(
    status=Pending(),
    applies=adapts_gpt2,
    hooks=editing_adapter(transpose_beforehand),
    fixed=fixed,
    after=["lora_alpha"],  # which scales B, and must find it under its own name
)
