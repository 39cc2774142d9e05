"""Without `partial_rotary_factor`, upstream rotates half of a GLM-style head where transformers may rotate all."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, current, samples, stand_aside

KEY, FACTOR = "{arch}.rope.dimension_count", "partial_rotary_factor"


def lacks_rotary_factor(checkpoint: Checkpoint) -> bool:
    glm_like = checkpoint.model_type.startswith("glm") or "n_routed_experts" in checkpoint.settings
    return glm_like and FACTOR not in checkpoint.settings and FACTOR not in checkpoint.rope


def rotate_as_transformers(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    from portkit.patching import reference

    original(*args, **kwargs)
    checkpoint = current().checkpoint
    assumes_half = model.model_arch.name in ("GLM4", "GLM4_MOE") and FACTOR not in model.rope_parameters
    if assumes_half and (source := reference.skeleton(checkpoint)):
        sizes = {2 * len(table) for name, table in source.named_buffers() if name.endswith("rotary_emb.inv_freq")}
        if reference.implied(checkpoint, "head_dim") in sizes:
            model.rope_parameters[FACTOR] = 1.0
            return
    stand_aside()


def fixed(upstream: Upstream) -> bool:
    sample = samples.llama(n_routed_experts=8).with_config(
        architectures=["SolarOpenForCausalLM"], model_type="solar_open"
    )
    return sample.convert(upstream).metadata.get(KEY) == samples.SIZES["head_dim"]


PATCH = Patch(
    status=Pending(), applies=lacks_rotary_factor, hooks={"TextModel.__init__": rotate_as_transformers}, fixed=fixed
)
