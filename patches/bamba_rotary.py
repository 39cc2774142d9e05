"""Bamba applies RoPE to half of each head, but upstream permutes q and k as if it applied to the whole head."""

from collections.abc import Iterator
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, current, editing_hparams, samples, weight


def is_bamba(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type == "bamba"


def set_rotary_size(hparams: dict[str, Any]) -> None:
    """Set `attn_rotary_emb` to half a head. transformers ignores this key, so a config needn't have it."""
    hparams["attn_rotary_emb"] = (
        hparams.get("head_dim") or hparams["hidden_size"] // hparams["num_attention_heads"]
    ) // 2


def permute_rotary_half(permute: Original, rows: Any, heads: int, key_heads: int | None) -> Any:
    import torch

    order = torch.arange(rows.shape[0]).reshape(key_heads or heads, 2, -1)
    order[:, 0] = permute(order[:, 0].flatten(), heads, key_heads).reshape(len(order), -1)
    return rows[order.flatten(), :] if len(rows.shape) > 1 else rows[order.flatten()]


def modify_tensors(original: Original, model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    with current().hook("LlamaModel.permute", permute_rotary_half):
        return iter(list(original(*args, **kwargs)))


def fixed(upstream: Upstream) -> bool:
    query, half = weight(samples.WIDTH, samples.WIDTH), samples.WIDTH // 4
    sample = samples.mamba_hybrid("Bamba", "bamba", attn_layer_indices=[1])
    result = sample.with_tensors({"model.layers.1.self_attn.q_proj.weight": query}).convert(upstream)
    written = result.tensors.get("blk.1.attn_q.weight")
    unmoved = written is not None and bool((written[half : 2 * half] == query[half : 2 * half].numpy()).all())
    return unmoved and result.metadata.get("{arch}.rope.dimension_count") == half


PATCH = Patch(
    status=Pending(),
    applies=is_bamba,
    hooks={
        **editing_hparams("GraniteHybridModel", set_rotary_size),
        "GraniteHybridModel.modify_tensors": modify_tensors,
    },
    fixed=fixed,
)
