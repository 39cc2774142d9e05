"""The settings that transformers runs a checkpoint with, whether or not config.json states them. For workers only."""

from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.reference import modeling


def setting(checkpoint: Checkpoint, key: str) -> Any:
    """Of the language model. None if transformers doesn't know the config, or the key."""
    try:
        return getattr(modeling.load_config(modeling.raw_config(checkpoint)).get_text_config(), key)
    except Exception:
        return None


def windowed_layers(checkpoint: Checkpoint) -> list[bool] | None:
    """Which layers attend to a window or a chunk, where the config goes by layer."""
    kinds = setting(checkpoint, "layer_types")
    return ["sliding" in kind or "chunked" in kind for kind in kinds] if kinds else None
