"""For StarCoder 2, Mamba and others, the runtime requires bias tensors, which a config can turn off."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, quirks, samples, weight


def has_no_biases(checkpoint: Checkpoint) -> bool:
    return (
        any("bias" in key and value is False for key, value in checkpoint.settings.items()) and not checkpoint.adapter
    )


def add_zeros(metadata: Metadata) -> None:
    for layer in range(metadata.layers):
        for part in quirks.NEEDS_BIASES.get(metadata.architecture, ()):
            name = f"blk.{layer}.{part}"
            if (shape := metadata.shape(f"{name}.weight")) and not metadata.shape(f"{name}.bias"):
                metadata.add_vector(f"{name}.bias", [0.0] * shape[0])


def fixed(upstream: Upstream) -> bool:
    tensors = {"model.layers.0.self_attn.o_proj.weight": weight(samples.WIDTH, samples.WIDTH)}
    sample = samples.family("Starcoder2ForCausalLM", use_bias=False).with_tensors(tensors)
    return "blk.0.attn_output.bias" in sample.convert(upstream).tensors


PATCH = Patch(status=Pending(), applies=has_no_biases, hooks=editing_settings(add_zeros), fixed=fixed)
