"""transformers 5's default `head_dim` of 128 overrides Nemotron-H's own `attention_head_dim`."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, current, editing_hparams

DEFAULT = 128


def is_overridden(checkpoint: Checkpoint) -> bool:
    seen = checkpoint.settings.get("head_dim", DEFAULT)
    return checkpoint.model_type == "nemotron_h" and checkpoint.head_size not in (None, seen)


def restore_size(hparams: dict[str, Any]) -> None:
    hparams["head_dim"] = current().checkpoint.head_size


PATCH = Patch(status=Pending(), applies=is_overridden, hooks=editing_hparams("NemotronHModel", restore_size))
