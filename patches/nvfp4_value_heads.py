"""Older commits reorder Qwen3.5's value heads only in float weights, so NVFP4 ones are silently wrong."""

import inspect
from typing import Any

from portkit.patching import Backport, Checkpoint, Original, Patch, Upstream, hooked, quantized_modules

BASE = "_LinearAttentionVReorderBase"


def has_packed_linear_attention(checkpoint: Checkpoint) -> bool:
    modules = quantized_modules(checkpoint).items()
    return any(".linear_attn." in name and module.scheme == "NVFP4" for name, module in modules)


def reorder_heads(model: Any, name: str, packed: Any) -> Any:
    """Reorder the value heads of packed weights or their scales. In both, a head is whole rows, or whole bytes."""
    import torch

    sizes = model.hparams
    key_heads, value_heads = sizes["linear_num_key_heads"], sizes["linear_num_value_heads"]

    def reorder(part: Any, axis: int) -> Any:
        return model._reorder_v_heads(part, axis, key_heads, value_heads // key_heads, part.shape[axis] // value_heads)

    raw, kind = packed.view(torch.uint8), name.split(".")[-2]
    if kind == "attn_qkv":
        start = 2 * key_heads * sizes["linear_key_head_dim"]
        raw = torch.cat([raw[:start], reorder(raw[start:], 0)])
    elif kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_out"):  # in_proj_z, in_proj_a, in_proj_b, out_proj
        raw = reorder(raw, int(kind == "ssm_out"))
    return raw.view(packed.dtype)


def repack(original: Original, model: Any, name: str, weight: Any, scale: Any, *rest: Any) -> Any:
    mapped = model.map_tensor_name(name)
    return original(name, reorder_heads(model, mapped, weight), reorder_heads(model, mapped, scale), *rest)


def fixed(upstream: Upstream) -> bool:
    import torch

    sizes = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    config = {"architectures": ["Qwen3_5ForCausalLM"], "num_hidden_layers": 1, "mtp_num_hidden_layers": 1, **sizes}
    model, seen = upstream.trial("Qwen3_5TextModel", **config), []
    weight = torch.arange(4, dtype=torch.uint8)[:, None].repeat(1, 32)
    scalars = [torch.tensor(1.0)] * (len(inspect.signature(model._repack_nvfp4).parameters) - 3)

    def watch(pack: Original, weight: Any, scale: Any) -> Any:
        seen.extend(weight[:, 0].tolist())
        return pack(weight, scale)

    with hooked(upstream["ModelBase"], "_nvfp4_pack", watch):
        model._repack_nvfp4("model.layers.0.linear_attn.in_proj_a.weight", weight, weight[:, :4].clone(), *scalars)
    return seen == [0, 2, 1, 3]


PATCH = Patch(
    status=Backport(), applies=has_packed_linear_attention, hooks={f"{BASE}._repack_nvfp4": repack}, fixed=fixed
)
