"""For GLM-4 and MPT upstream writes a constant where the config has a norm epsilon, a rope base or a context length."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, samples

EPSILON = "{arch}.attention.layer_norm_rms_epsilon"
KEYS = {
    "glm": {EPSILON: "rms_norm_eps", "{arch}.context_length": "max_position_embeddings"},
    "mpt": {"{arch}.attention.layer_norm_epsilon": "layer_norm_epsilon"},
}


def is_one_of_them(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type in KEYS and not checkpoint.adapter


def follow_the_config(metadata: Metadata) -> None:
    checkpoint = current().checkpoint
    stated = {key: checkpoint.settings.get(name) for key, name in KEYS[checkpoint.model_type].items()}
    for key, value in (stated | {"{arch}.rope.freq_base": checkpoint.rope["rope_theta"]}).items():
        if value and key in metadata:
            metadata[key] = value


def fixed(upstream: Upstream) -> bool:
    glm = samples.family("GlmForCausalLM", rms_norm_eps=0.25).with_config(model_type="glm")
    return glm.convert(upstream).metadata.get(EPSILON) == 0.25


PATCH = Patch(status=Pending(), applies=is_one_of_them, hooks=editing_settings(follow_the_config), fixed=fixed)
