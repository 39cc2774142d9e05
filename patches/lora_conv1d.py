"""Upstream transposes GPT-2's weights, and an adapter's pairs too, which are already the right way round."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, current, editing_adapter, pairs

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


PATCH = Patch(
    status=Pending(),
    applies=adapts_gpt2,
    hooks=editing_adapter(transpose_beforehand),
    after=["lora_alpha"],  # which scales B, and must find it under its own name
)
