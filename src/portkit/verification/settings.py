"""The settings check: compares hyperparameters with the config, since logits on a short text barely show them."""

import math
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checks import FAILED, NOT_RUN, PASSED, Check
from portkit.gguf_file.header import Header
from portkit.upstream import quirks
from portkit.verification.oracle import Settings

EPSILON_KEYS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_sequence_length")
RUNTIME_ROPE_BASE = 10000.0
# Each GGUF key, and its names in config.json.
OTHERS = {
    "embedding_length": ("hidden_size",),
    "attention.head_count": ("num_attention_heads",),
    "attention.clamp_kqv": ("clip_qkv",),
    "attention.scale": ("attention_multiplier",),
    "attention.q_lora_rank": ("q_lora_rank",),
    "attention.kv_lora_rank": ("kv_lora_rank",),
    "attention.indexer.top_k": ("index_topk",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "logit_scale": ("logit_scale", "logits_scaling"),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "use_parallel_residual": ("use_parallel_residual",),
    "expert_count": ("num_local_experts", "num_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "ssm.conv_kernel": ("conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim"),
    "ssm.state_size": ("state_size", "mamba_d_state", "ssm_state_size"),
}
ROPE = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}


def expect_settings(checkpoint: Checkpoint, defaults: dict[str, Any], window: int | None) -> Settings:
    """Return the settings that the GGUF should have.

    `defaults` are transformers' defaults, which show which of several synonymous keys the model reads.
    """

    def first_number(keys: tuple[str, ...]) -> Any:
        values = (
            (defaults | checkpoint.settings).get(key) for key in sorted(keys, key=lambda key: key not in defaults)
        )
        return next((value for value in values if type(value) in (int, float)), None)

    rope = checkpoint.rope
    base = rope["rope_theta"] or Checkpoint(checkpoint.source, defaults).rope["rope_theta"]
    known = {key: value for key, value in checkpoint.settings.items() if key in defaults or not defaults}
    others = {name: next((known[key] for key in keys if key in known), None) for name, keys in OTHERS.items()}
    scaled = rope["rope_type"] != "default"
    others |= {name: rope.get(key, known.get(key) if scaled else None) for name, key in ROPE.items()}
    return Settings(
        norm_epsilon=first_number(EPSILON_KEYS),
        rope_base=base if isinstance(base, (int, float)) else None,
        rope_factor=rope.get("factor") if rope["rope_type"] in ("linear", "yarn") else None,
        context_length=first_number(CONTEXT_KEYS),
        window=window if window and window < (first_number(CONTEXT_KEYS) or math.inf) else 0,
        others={
            name: value for name, value in others.items() if isinstance(value, (int, float)) and math.isfinite(value)
        },
    )


def is_capped(header: Header, expected: Settings) -> bool:
    """Return whether the file's context length was capped where llama.cpp's window would differ from the source's."""
    name = str(header.metadata.get("general.architecture"))
    used = quirks.runtime_window(name, header.layers, header.setting("attention.sliding_window"))
    safe = expected.window and quirks.safe_context(expected.window, used)
    return bool(safe and header.setting("context_length") == safe < (expected.context_length or math.inf))


def check_settings(header: Header, expected: Settings, window: int | None) -> Check:
    """Check the file's hyperparameters against the source's.

    `window` is the sliding window that llama.cpp reports, if any. For some architectures it ignores the file's.
    """
    epsilon = header.setting("attention.layer_norm_rms_epsilon") or header.setting("attention.layer_norm_epsilon")
    compared: dict[str, tuple[Any, Any]] = {
        "norm epsilon": (epsilon, expected.norm_epsilon),
        "rope base": (header.setting("rope.freq_base") or RUNTIME_ROPE_BASE, expected.rope_base),
        "rope factor": (header.setting("rope.scaling.factor") or 1.0, expected.rope_factor),
        "context length": (header.setting("context_length"), expected.context_length),
    }
    if window is None:
        window = header.setting("attention.sliding_window")
    if is_capped(header, expected):
        compared["context length"] = (header.setting("context_length"),) * 2
    elif expected.window and window is not None:
        compared["sliding window"] = (window or None, expected.window)
    stated = {name: (header.setting(name), in_config) for name, in_config in expected.others.items()}
    compared |= {name: pair for name, pair in stated.items() if isinstance(pair[0], (int, float))}
    compared = {name: pair for name, pair in compared.items() if pair[1] is not None}
    if not compared:
        return Check("settings", NOT_RUN, detail="The config states none of the settings to compare.")
    # Some encoders reserve their first two positions.
    slack = {"context length": 2 if header.setting("attention.causal") is False else 0}
    faults = [
        f"The {name} is {_number(actual)}, and the config says {_number(in_config)}."
        for name, (actual, in_config) in compared.items()
        if not isinstance(actual, (int, float))
        or not math.isclose(actual, in_config, rel_tol=2e-7, abs_tol=slack.get(name, 0))
    ]
    figure = f"{len(faults)} of {len(compared)} differ" if faults else f"{len(compared)} equal the config's"
    figures = {name.replace(" ", "_"): {"gguf": pair[0], "source": pair[1]} for name, pair in compared.items()}
    return Check("settings", FAILED if faults else PASSED, figure, "equal", " ".join(faults), figures)


def _number(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else "missing" if value is None else str(value)
