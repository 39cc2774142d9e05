"""transformers 5's default `head_dim` of 128 overrides Nemotron-H's own `attention_head_dim`."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, current, editing_hparams, samples

DEFAULT = 128


def is_overridden(checkpoint: Checkpoint) -> bool:
    seen = checkpoint.settings.get("head_dim", DEFAULT)
    return checkpoint.model_type == "nemotron_h" and checkpoint.head_size not in (None, seen)


def restore_size(hparams: dict[str, Any]) -> None:
    hparams["head_dim"] = current().checkpoint.head_size


def fixed(upstream: Upstream) -> bool:
    """Check the head size, also with the default saved in the config, which shows the defect in transformers 4 too."""
    size = samples.WIDTH // 2
    cases = (samples.nemotron_h(attention_head_dim=size, head_dim=saved) for saved in (DEFAULT, None))
    return all(sample.convert(upstream).metadata.get("{arch}.attention.key_length") == size for sample in cases)


PATCH = Patch(
    status=Pending(), applies=is_overridden, hooks=editing_hparams("NemotronHModel", restore_size), fixed=fixed
)
