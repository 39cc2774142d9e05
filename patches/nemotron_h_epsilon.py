"""Nemotron-H's norms use `layer_norm_epsilon`, but upstream writes a leftover key's value, or 1e-5."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, current, editing_metadata


def states_epsilon(checkpoint: Checkpoint) -> bool:
    return (
        checkpoint.model_type == "nemotron_h" and "layer_norm_epsilon" in checkpoint.settings and not checkpoint.adapter
    )


def write_epsilon(metadata: Metadata) -> None:
    metadata["{arch}.attention.layer_norm_rms_epsilon"] = float(current().checkpoint.settings["layer_norm_epsilon"])


PATCH = Patch(
    status=Pending(),
    applies=states_epsilon,
    hooks=editing_metadata(write_epsilon),
    after=["chat_templates"],  # the order of new keys reaches the bytes
)
