"""Without `partial_rotary_factor`, upstream rotates half a head in GLM's kin, where transformers may rotate all."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, current, samples, stand_aside

KEY, SHARE = "{arch}.rope.dimension_count", "partial_rotary_factor"


def states_no_share(checkpoint: Checkpoint) -> bool:
    kin = checkpoint.model_type.startswith("glm") or "n_routed_experts" in checkpoint.settings
    return kin and SHARE not in checkpoint.settings and SHARE not in checkpoint.rope


def rotate_as_transformers(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    from portkit.patching import reference

    original(*args, **kwargs)
    checkpoint = current().checkpoint
    assumes_half = model.model_arch.name in ("GLM4", "GLM4_MOE") and SHARE not in model.rope_parameters
    if assumes_half and (source := reference.skeleton(checkpoint)):
        sizes = {2 * len(table) for name, table in source.named_buffers() if name.endswith("rotary_emb.inv_freq")}
        if reference.implied(checkpoint, "head_dim") in sizes:
            model.rope_parameters[SHARE] = 1.0
            return
    stand_aside()


def fixed(upstream: Upstream) -> bool:
    sample = samples.llama(n_routed_experts=8).with_config(
        architectures=["SolarOpenForCausalLM"], model_type="solar_open"
    )
    return sample.convert(upstream).metadata.get(KEY) == samples.SIZES["head_dim"]


PATCH = Patch(
    status=Pending(), applies=states_no_share, hooks={"TextModel.__init__": rotate_as_transformers}, fixed=fixed
)
