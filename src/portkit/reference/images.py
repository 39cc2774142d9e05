"""Computes image embeddings with a model's vision tower and projector in transformers. For workers only."""

import inspect
from typing import Any

import torch

from portkit.checkpoint import Checkpoint
from portkit.reference import modeling


def embeddings(checkpoint: Checkpoint, model: Any, pixels: Any) -> Any:
    """Return one embedding per image token. `pixels` are normalised, with the shape (channels, height, width)."""
    model = modeling.unwrapped(model)
    parameters = inspect.signature(model.get_image_features).parameters
    inputs = {"pixel_values": pixels[None]}
    if "image_grid_thw" in parameters:
        inputs = _as_patches(pixels, model.config.vision_config)
    elif checkpoint.config.get("model_type") in ("idefics3", "smolvlm"):
        inputs = {"pixel_values": pixels[None, None]}
    elif "image_sizes" in parameters:
        inputs["image_sizes"] = torch.tensor([pixels.shape[1:]])
    output = model.get_image_features(**inputs)
    features = getattr(output, "pooler_output", output)
    parts = [features, *(getattr(output, "deepstack_features", None) or ())]  # llama.cpp concatenates them
    rows = [torch.cat(list(part)) if isinstance(part, (list, tuple)) else part for part in parts]
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in rows], -1)


def _as_patches(pixels: Any, config: Any) -> dict[str, Any]:
    """Return the pixels in Qwen's layout: patches that get merged are adjacent, and a still image repeats in time."""
    size, merge, frames = config.patch_size, config.spatial_merge_size, config.temporal_patch_size
    channels, rows, columns = len(pixels), pixels.shape[1] // size, pixels.shape[2] // size
    cut = pixels.reshape(channels, 1, rows // merge, merge, size, columns // merge, merge, size)
    patches = cut.expand(-1, frames, *[-1] * 6).permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(rows * columns, -1)
    return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, rows, columns]])}


def layers(model: Any, count: int) -> Any:
    """Return the vision tower's list of layers, or () if none has at least `count`."""
    stacks = (each for name, each in model.named_modules() if "vis" in name and isinstance(each, torch.nn.ModuleList))
    return next((stack for stack in stacks if len(stack) >= count), ())
