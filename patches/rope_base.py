"""For GPT-NeoX, Gemma and others upstream writes no rope base, so the runtime silently uses 10000."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, current, editing_metadata

RUNTIME_DEFAULT = 10000


def has_another_base(checkpoint: Checkpoint) -> bool:
    base = checkpoint.rope["rope_theta"]
    return not checkpoint.adapter and isinstance(base, (int, float)) and base != RUNTIME_DEFAULT


def write_base(metadata: Metadata) -> None:
    metadata.setdefault("{arch}.rope.freq_base", float(current().checkpoint.rope["rope_theta"]))


PATCH = Patch(
    status=Pending(),
    applies=has_another_base,
    hooks=editing_metadata(write_base),
    after=["nemotron_h_epsilon"],  # the order of new keys reaches the bytes
)
