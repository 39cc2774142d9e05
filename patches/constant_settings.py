"""For GLM-4, MPT, ModernBERT and Phi, upstream ignores a norm epsilon, RoPE base or size that the config sets."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, samples

EPSILON = "{arch}.attention.layer_norm_rms_epsilon"
KEYS = {
    "glm": {EPSILON: "rms_norm_eps", "{arch}.context_length": "max_position_embeddings"},
    "modernbert": {"{arch}.attention.layer_norm_epsilon": "norm_eps"},
    "phi": {"{arch}.attention.head_count_kv": "num_key_value_heads"},
    "mpt": {"{arch}.attention.layer_norm_epsilon": "layer_norm_epsilon"},
}


def is_affected_family(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type in KEYS and not checkpoint.adapter


def copy_from_config(metadata: Metadata) -> None:
    checkpoint = current().checkpoint
    stated = {key: checkpoint.settings.get(name) for key, name in KEYS[checkpoint.model_type].items()}
    base = {"{arch}.rope.freq_base": checkpoint.rope["rope_theta"]} if checkpoint.model_type == "glm" else {}
    metadata.update({key: value for key, value in (stated | base).items() if value})


def fixed(upstream: Upstream) -> bool:
    glm = samples.family("GlmForCausalLM", rms_norm_eps=0.25).with_config(model_type="glm")
    return glm.convert(upstream).metadata.get(EPSILON) == 0.25


PATCH = Patch(status=Pending(), applies=is_affected_family, hooks=editing_settings(copy_from_config), fixed=fixed)
