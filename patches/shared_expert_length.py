"""For ERNIE 4.5, upstream derives the shared expert's width from the KV head count, and is right only by chance."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples, weight

KEY = "{arch}.expert_shared_feed_forward_length"


def has_shared_experts(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.settings.get("moe_num_shared_experts")) and not checkpoint.adapter


def write_length(metadata: Metadata) -> None:
    shapes = (metadata.shape(f"blk.{layer}.ffn_down_shexp.weight") for layer in range(metadata.layers))
    if KEY in metadata and (shape := next(filter(None, shapes), None)):
        metadata[KEY] = int(shape[-1])


def fixed(upstream: Upstream) -> bool:
    experts = dict(moe_num_experts=4, moe_k=2, moe_layer_interval=1, moe_layer_start_index=0, moe_intermediate_size=40)
    sample = samples.family("Ernie4_5_MoeForCausalLM", moe_num_shared_experts=1, **experts)
    tensors = {"model.layers.0.mlp.shared_experts.down_proj.weight": weight(samples.WIDTH, 40)}
    return sample.with_tensors(tensors).convert(upstream).metadata.get(KEY) == 40


PATCH = Patch(status=Pending(), applies=has_shared_experts, hooks=editing_settings(write_length), fixed=fixed)
