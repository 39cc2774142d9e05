"""For GPT-2, Phi and others, upstream assumes an MLP of four times the hidden size, so other sizes don't load."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_metadata, samples, weight

KEY = "{arch}.feed_forward_length"
FAMILIES = {  # affected architectures: the config key, and the MLP's down projection
    "GPT2LMHeadModel": ("n_inner", "transformer.h.0.mlp.c_proj.weight"),
    "GPTBigCodeForCausalLM": ("n_inner", "transformer.h.0.mlp.c_proj.weight"),
    "CodeShellForCausalLM": ("n_inner", "transformer.h.0.mlp.c_proj.weight"),
    "PhiForCausalLM": ("intermediate_size", "model.layers.0.mlp.fc2.weight"),
    "FalconForCausalLM": ("ffn_hidden_size", "transformer.h.0.mlp.dense_4h_to_h.weight"),
}


def stated_length(checkpoint: Checkpoint) -> object:
    return next(filter(None, map(checkpoint.settings.get, ("intermediate_size", "n_inner", "ffn_hidden_size"))), None)


def states_length(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and isinstance(stated_length(checkpoint), int)


def write_length(metadata: Metadata) -> None:
    stated, down = stated_length(current().checkpoint), metadata.shape("blk.0.ffn_down.weight")
    if down and down[-1] == stated and metadata.get(KEY) == 4 * down[0]:
        metadata[KEY] = stated


def fixed(upstream: Upstream) -> bool:
    def follows(architecture: str, key: str, down: str) -> bool:
        sample = samples.family(architecture).with_config(**{"intermediate_size": None, key: 96})
        shape = (96, samples.WIDTH) if architecture == "GPT2LMHeadModel" else (samples.WIDTH, 96)
        return sample.with_tensors({down: weight(*shape)}).convert(upstream).metadata.get(KEY) == 96

    return all(follows(architecture, *rest) for architecture, rest in FAMILIES.items())


PATCH = Patch(status=Pending(), applies=states_length, hooks=editing_metadata(write_length), fixed=fixed)
