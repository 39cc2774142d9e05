"""The settings that transformers runs a checkpoint with, whether or not config.json states them. For workers only."""

import inspect
from typing import Any

import transformers

from portkit.checkpoint import Checkpoint
from portkit.reference import modeling

BESIDE_ROPE = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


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


def rope(checkpoint: Checkpoint) -> dict[str, Any]:
    """The rotary settings, if all layers share them. Else, or if transformers doesn't know the config, empty."""
    found = setting(checkpoint, "rope_parameters") or setting(checkpoint, "rope_scaling") or {}
    kind = found.get("rope_type", found.get("type"))
    # transformers 4 keeps these beside the others.
    beside = {key: value for key in BESIDE_ROPE if (value := setting(checkpoint, key)) is not None}
    return beside | found | {"rope_type": kind} if kind else {}


def router_source(checkpoint: Checkpoint) -> str:
    """The code with which transformers chooses experts: that of a router, and of the block around it."""
    model = modeling.skeleton(checkpoint)
    for block in model.modules() if model else ():
        parts = dict(block.named_children())
        if "experts" in parts and (router := parts.get("gate", parts.get("router"))) is not None:
            return inspect.getsource(type(block)) + inspect.getsource(type(router))
    return ""


def is_backbone(checkpoint: Checkpoint) -> bool:
    """Whether it is a causal language model's class without the head. It imports no model."""
    if not checkpoint.architecture.endswith("Model"):
        return False
    return f"{checkpoint.architecture.removesuffix('Model')}ForCausalLM" in transformers.__all__
