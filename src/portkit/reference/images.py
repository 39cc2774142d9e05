"""What a vision tower and its projector give for an image's pixels. For workers only."""

import inspect
from typing import Any

import torch

from portkit.checkpoint import Checkpoint
from portkit.reference import modeling


def embeddings(checkpoint: Checkpoint, model: Any, pixels: Any) -> Any:
    """One row for each of the image's tokens. `pixels` are normalised, as channels, rows and columns."""
    model = modeling.unwrapped(model)
    takes = inspect.signature(model.get_image_features).parameters
    given = {"pixel_values": pixels[None]}
    if "image_grid_thw" in takes:
        given = _as_patches(pixels, model.config.vision_config)
    elif checkpoint.config.get("model_type") in ("idefics3", "smolvlm"):
        given = {"pixel_values": pixels[None, None]}
    elif "image_sizes" in takes:
        given["image_sizes"] = torch.tensor([pixels.shape[1:]])
    output = model.get_image_features(**given)
    found = getattr(output, "pooler_output", output)
    parts = [found, *(getattr(output, "deepstack_features", None) or ())]  # the runtime joins them
    rows = [torch.cat(list(part)) if isinstance(part, (list, tuple)) else part for part in parts]
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in rows], -1)


def _as_patches(pixels: Any, config: Any) -> dict[str, Any]:
    """Qwen's layout: the patches of each square that is merged lie together, and a still image is repeated in time."""
    size, merge, frames = config.patch_size, config.spatial_merge_size, config.temporal_patch_size
    channels, rows, columns = len(pixels), pixels.shape[1] // size, pixels.shape[2] // size
    cut = pixels.reshape(channels, 1, rows // merge, merge, size, columns // merge, merge, size)
    patches = cut.expand(-1, frames, *[-1] * 6).permute(2, 5, 3, 6, 0, 1, 4, 7).reshape(rows * columns, -1)
    return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, rows, columns]])}


def layers(model: Any, count: int) -> Any:
    """The tower's stack, if it has at least so many."""
    stacks = (each for name, each in model.named_modules() if "vis" in name and isinstance(each, torch.nn.ModuleList))
    return next((stack for stack in stacks if len(stack) >= count), ())
