"""For several new families, upstream reads the publisher's config keys, which transformers replaces when it saves.

This patch computes each missing one from the settings that transformers runs the model with.
"""

from collections.abc import Callable
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, current, samples, stand_aside

ROPE = "rope_parameters"
Config = Any  # transformers' config of the language model


def flags(kinds: list[str], wanted: str) -> list[int]:
    return [int(kind == wanted) for kind in kinds]


def deepseek_v4(config: Config) -> dict[str, Any]:
    rope, unread = config.rope_parameters["compress"], ("rope_theta", "partial_rotary_factor", "attention_factor")
    is_scaled = "factor" in rope and not current().checkpoint.settings.get("rope_scaling")  # upstream reads that
    return {
        "compress_ratios": [config.compress_rates.get(kind, 0) for kind in config.layer_types],
        ROPE: {key: value for key, value in rope.items() if key not in unread and is_scaled},
    }


def dots3_note(config: Config) -> dict[str, Any]:
    names = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    stated = config.to_dict()
    sliding = stated | next(iter(stated.get("per_layer_config", {}).values()), {})
    return {f"swa_{name}": sliding[name] for name in (*names, "head_dim")} | {
        "scoring_func": "sigmoid",
        "sliding_window_size": config.sliding_window,
        "apply_mla_qkv_lora_rescale": True,
        "first_k_dense_replace": [*config.mlp_layer_types, "sparse"].index("sparse"),
        ROPE: {"full_attention": config.rope_parameters.get("indexed_attention", {})},
    }


def flint(config: Config) -> dict[str, Any]:
    unrotated = [layer for layer, kind in enumerate(config.layer_types) if kind != "sliding_attention"]
    return {"no_rope_layer_indices": unrotated, "scoring_func": "sigmoid", "router_expert_bias": False}


def glm5_next(config: Config) -> dict[str, Any]:
    linear = {
        "num_heads": config.linear_num_heads,
        "head_dim": config.linear_head_dim,
        "short_conv_kernel_size": config.linear_conv_kernel_dim,
        "gate_lower_bound": config.linear_lower_bound,
    }
    return {"linear_attn_config": linear, "mla_use_nope": True, "scoring_func": "sigmoid"}


def inkling2_loop(config: Config) -> dict[str, Any]:
    core = {"core_start": config.loop_layer_index_start, "core_end": config.loop_layer_index_end}
    loop = {"num_passes": config.loop_num_passes, "gate_rank": config.loop_gate_rank, "is_varloop": False}
    return {"loop_config": core | loop}


def mimo_v2_flash(config: Config) -> dict[str, Any]:
    return {f"swa_{name}": getattr(config, name) for name in ("head_dim", "num_attention_heads", "v_head_dim")} | {
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "hybrid_layer_pattern": flags(config.layer_types, "sliding_attention"),
        "layernorm_epsilon": config.rms_norm_eps,
        ROPE: {"partial_rotary_factor": config.rope_parameters["full_attention"].get("partial_rotary_factor", 1.0)},
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }


def minimax_m3(config: Config) -> dict[str, Any]:
    sparse = {
        "sparse_num_index_heads": config.index_n_heads,
        "sparse_index_dim": config.index_head_dim,
        "sparse_topk_blocks": config.index_topk_blocks,
        "sparse_block_size": config.index_block_size,
        "sparse_local_block": config.index_local_blocks,
        "sparse_attention_freq": flags(config.layer_types, "indexed_attention"),
    }
    return {
        "sparse_attention_config": sparse,
        "moe_layer_freq": flags(config.mlp_layer_types, "sparse"),
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
    }


# By the start of the language model's model_type.
FAMILIES: dict[str, Callable[[Config], dict[str, Any]]] = {
    each.__name__: each
    for each in (deepseek_v4, dots3_note, flint, glm5_next, inkling2_loop, mimo_v2_flash, minimax_m3)
}


def is_affected_family(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type.startswith(tuple(FAMILIES))


def add_published_keys(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    from portkit.patching import reference

    original(*args, **kwargs)
    checkpoint = current().checkpoint
    derive = next(each for start, each in FAMILIES.items() if checkpoint.model_type.startswith(start))
    derived = derive(config) if (config := reference.text_config(checkpoint)) else {}
    rope = {key: value for key, value in derived.pop(ROPE, {}).items() if key not in model.rope_parameters}
    missing = {key: checkpoint.settings.get(key, value) for key, value in derived.items() if key not in model.hparams}
    model.hparams.update(missing)
    model.rope_parameters.update(rope)
    if not missing and not rope:
        stand_aside()


def fixed(upstream: Upstream) -> bool:
    sample = samples.family("FlintForCausalLM", model_type="flint", num_experts=samples.EXPERTS)
    return "{arch}.expert_gating_func" in sample.convert(upstream).metadata


PATCH = Patch(
    status=Pending(), applies=is_affected_family, hooks={"TextModel.__init__": add_published_keys}, fixed=fixed
)
