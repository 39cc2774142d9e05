"""transformers 5 saves no k and v weights for Gemma 3n layers that share a KV cache, but the runtime needs them."""

import re
from collections.abc import Callable
from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, adding_tensors, current, quirks, samples, weight

UNUSED = re.compile(r"(.*layers\.)(\d+)(\.self_attn\.(?:k_proj|v_proj|k_norm)\..*)")


def shares_caches(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.settings.get("num_kv_shared_layers")) and not checkpoint.adapter


def placeholders(model: Any) -> dict[str, Callable[[], Any]]:
    """Return an earlier layer's tensors as placeholders for the missing ones, which the runtime never reads."""
    first = model.block_count - current().checkpoint.settings["num_kv_shared_layers"]
    if first != quirks.SHARES_CACHE_FROM.get(model.gguf_writer.arch):
        return {}
    copies = {
        f"{match[1]}{layer}{match[3]}": load
        for layer in range(first, model.block_count)
        for name, load in model.model_tensors.items()
        if (match := UNUSED.fullmatch(name)) and int(match[2]) == first - 1
    }
    return {name: load for name, load in copies.items() if name not in model.model_tensors}


def fixed(upstream: Upstream) -> bool:
    sample = samples.family(
        "Gemma3nForCausalLM",
        num_hidden_layers=21,
        num_kv_shared_layers=1,
        layer_types=["full_attention"] * 21,
        activation_sparsity_pattern=[0.5] * 21,
        altup_active_idx=0,
        altup_num_inputs=4,
        hidden_size_per_layer_input=8,
    )
    tensors = {"model.layers.19.self_attn.k_proj.weight": weight(samples.WIDTH, samples.WIDTH)}
    return "blk.20.attn_k.weight" in sample.with_tensors(tensors).convert(upstream).tensors


PATCH = Patch(status=Pending(), applies=shares_caches, hooks=adding_tensors(placeholders), fixed=fixed)
