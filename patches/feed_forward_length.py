"""For GPT-2, Phi and others upstream assumes an MLP four times the model's width, and any other doesn't load."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, current, editing_metadata

KEY = "{arch}.feed_forward_length"


def stated_length(checkpoint: Checkpoint) -> object:
    return next(filter(None, map(checkpoint.settings.get, ("intermediate_size", "n_inner", "ffn_hidden_size"))), None)


def states_length(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and isinstance(stated_length(checkpoint), int)


def follow_the_tensors(metadata: Metadata) -> None:
    stated, down = stated_length(current().checkpoint), metadata.shape("blk.0.ffn_down.weight")
    if down and down[-1] == stated and metadata.get(KEY) == 4 * down[0]:
        metadata[KEY] = stated


PATCH = Patch(status=Pending(), applies=states_length, hooks=editing_metadata(follow_the_tensors))
