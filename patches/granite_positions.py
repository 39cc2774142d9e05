"""Upstream assumes that a Granite with Mamba layers has no RoPE, whatever `position_embedding_type` says."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples

KEY = "{arch}.rope.scaling.finetuned"  # the runtime's switch for RoPE in this family


def asks_for_rope(checkpoint: Checkpoint) -> bool:
    rotates = checkpoint.settings.get("position_embedding_type") == "rope"
    return rotates and checkpoint.model_type == "granitemoehybrid" and not checkpoint.adapter


def enable_rope(metadata: Metadata) -> None:
    metadata[KEY] = True


def fixed(upstream: Upstream) -> bool:
    sample = samples.mamba_hybrid("GraniteMoeHybrid", "granitemoehybrid", layer_types=["mamba", "attention"])
    return sample.with_config(position_embedding_type="rope").convert(upstream).metadata.get(KEY) is True


PATCH = Patch(status=Pending(), applies=asks_for_rope, hooks=editing_settings(enable_rope), fixed=fixed)
