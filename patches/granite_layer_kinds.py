"""transformers 5 calls a hybrid Granite's attention layers `full_attention`, and upstream takes them for Mamba."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside


def is_hybrid_granite(checkpoint: Checkpoint) -> bool:
    """transformers renames the kinds as it loads a config, so a published one is affected too."""
    return checkpoint.model_type == "granitemoehybrid"


def under_either_name(original: Original, model: Any) -> list[int]:
    kinds = model.hparams.get("layer_types") or ()
    if "full_attention" not in kinds:
        stand_aside()
    return sorted({*original(), *(layer for layer, kind in enumerate(kinds) if kind == "full_attention")})


def fixed(upstream: Upstream) -> bool:
    sample = samples.mamba_hybrid("GraniteMoeHybrid", "granitemoehybrid", layer_types=["mamba", "full_attention"])
    return sample.convert(upstream).metadata.get("{arch}.attention.head_count_kv") == [0, 2]


PATCH = Patch(
    status=Pending(),
    applies=is_hybrid_granite,
    hooks={"GraniteHybridModel.get_attn_layers": under_either_name},
    fixed=fixed,
)
