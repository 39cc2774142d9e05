"""Upstream counts the dense layers by `first_k_dense_replace`, where transformers 5 may go by `mlp_layer_types`."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples

KEY = "{arch}.leading_dense_block_count"


def may_count_otherwise(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    otherwise = "mlp_layer_types" in settings or "first_k_dense_replace" not in settings
    return otherwise and not checkpoint.adapter and any("experts" in key for key in settings)


def follow_the_tensors(metadata: Metadata) -> None:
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


PATCH = Patch(status=Pending(), applies=may_count_otherwise, hooks=editing_settings(follow_the_tensors), fixed=fixed)
