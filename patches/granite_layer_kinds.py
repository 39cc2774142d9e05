"""transformers 5 calls a hybrid Granite's attention layers `full_attention`, and upstream treats them as Mamba."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside


def is_hybrid_granite(checkpoint: Checkpoint) -> bool:
    """Match every hybrid Granite: transformers renames the layer types on load, so published configs are hit too."""
    return checkpoint.model_type == "granitemoehybrid"


def find_attention_layers(original: Original, model: Any) -> list[int]:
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
    hooks={"GraniteHybridModel.get_attn_layers": find_attention_layers},
    fixed=fixed,
)
