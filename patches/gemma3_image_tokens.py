"""Upstream reads Gemma 3's tokens per image from its processor, or assumes 256, instead of using the config."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside


def states_tokens(checkpoint: Checkpoint) -> bool:
    return "mm_tokens_per_image" in checkpoint.config and not checkpoint.adapter


def use_config_token_count(original: Original, model: Any) -> None:
    if model.preprocessor_config.get("image_seq_length", 256) == (count := model.global_config["mm_tokens_per_image"]):
        stand_aside()
    model.preprocessor_config["image_seq_length"] = count
    original()


def fixed(upstream: Upstream) -> bool:
    return samples.gemma3_tower().convert(upstream).metadata.get("{arch}.vision.projector.scale_factor") == 2


PATCH = Patch(
    status=Pending(),
    applies=states_tokens,
    hooks={"Gemma3VisionModel.set_gguf_parameters": use_config_token_count},
    fixed=fixed,
)
