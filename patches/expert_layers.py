"""Upstream counts the dense layers from `first_k_dense_replace`, but transformers 5 may use `mlp_layer_types`."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples

KEY = "{arch}.leading_dense_block_count"


def may_be_miscounted(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    ambiguous = "mlp_layer_types" in settings or "first_k_dense_replace" not in settings
    return ambiguous and not checkpoint.adapter and any("experts" in key for key in settings)


def write_dense_count(metadata: Metadata) -> None:
    layers = range(metadata.layers)
    routed = [layer for layer in layers if metadata.shape(f"blk.{layer}.ffn_gate_inp.weight")]
    dense = [layer for layer in layers if layer not in routed and metadata.shape(f"blk.{layer}.ffn_down.weight")]
    if KEY in metadata and routed and dense + routed == list(layers):
        metadata[KEY] = len(dense)


def fixed(upstream: Upstream) -> bool:
    sample = samples.deepseek(
        model_type="trial", mlp_layer_types=["dense", "sparse"], **samples.DIALECTS, v_head_dim=16
    )
    return sample.with_config(first_k_dense_replace=None).convert(upstream).metadata.get(KEY) == 1


PATCH = Patch(status=Pending(), applies=may_be_miscounted, hooks=editing_settings(write_dense_count), fixed=fixed)
