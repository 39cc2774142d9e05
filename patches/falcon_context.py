"""Upstream gives every Falcon a context length of 2048, whatever its config says."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, samples

KEY = "{arch}.context_length"


def states_context(checkpoint: Checkpoint) -> bool:
    stated = isinstance(checkpoint.settings.get("max_position_embeddings"), int)
    return checkpoint.model_type == "falcon" and stated and not checkpoint.adapter


def write_context(metadata: Metadata) -> None:
    metadata[KEY] = current().checkpoint.settings["max_position_embeddings"]


def fixed(upstream: Upstream) -> bool:
    sample = samples.family("FalconForCausalLM", model_type="falcon", max_position_embeddings=8192)
    return sample.with_config(head_dim=None).convert(upstream).metadata.get(KEY) == 8192


PATCH = Patch(status=Pending(), applies=states_context, hooks=editing_settings(write_context), fixed=fixed)
