"""Without `partial_rotary_factor`, upstream rotates half a head in GLM's kin, where transformers may rotate all."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, samples

KEY = "{arch}.rope.dimension_count"


def states_no_share(checkpoint: Checkpoint) -> bool:
    stated = "partial_rotary_factor" in checkpoint.settings or "partial_rotary_factor" in checkpoint.rope
    return not stated and not checkpoint.adapter and "n_routed_experts" in checkpoint.settings


def rotate_as_transformers(metadata: Metadata) -> None:
    from portkit.patching import reference

    if metadata.architecture == "glm4moe" and (model := reference.skeleton(current().checkpoint)):
        sizes = {2 * len(table) for name, table in model.named_buffers() if name.endswith("rotary_emb.inv_freq")}
        if len(sizes) == 1:
            metadata[KEY] = sizes.pop()


def fixed(upstream: Upstream) -> bool:
    sample = samples.llama(n_routed_experts=8).with_config(
        architectures=["SolarOpenForCausalLM"], model_type="solar_open"
    )
    return sample.convert(upstream).metadata.get(KEY) == samples.SIZES["head_dim"]


PATCH = Patch(status=Pending(), applies=states_no_share, hooks=editing_settings(rotate_as_transformers), fixed=fixed)
