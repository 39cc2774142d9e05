"""The runtime scales every pair by `lora_alpha / rank`, so rsLoRA and `alpha_pattern` come out silently wrong.

The difference is folded into B.
"""

import math
from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, current, editing_adapter, pairs, pattern_value


def has_other_scales(checkpoint: Checkpoint) -> bool:
    config = checkpoint.adapter.config if checkpoint.adapter else {}
    return bool(config.get("use_rslora") or config.get("alpha_pattern"))


def fold_into_b(tensors: dict[str, Any]) -> dict[str, Any]:
    from portkit.patching.reference import pattern_keys

    checkpoint = current().checkpoint
    assert checkpoint.adapter
    config, keys = checkpoint.adapter.config, pattern_keys(checkpoint)
    for module, pair in pairs(checkpoint.adapter).items():
        factor = pattern_value(config.get("alpha_pattern"), keys[module], config["lora_alpha"]) / config["lora_alpha"]
        if config.get("use_rslora"):
            factor *= math.sqrt(pattern_value(config.get("rank_pattern"), keys[module], config["r"]))
        tensors[pair["B"]] = tensors[pair["B"]].float() * factor
    return tensors


PATCH = Patch(status=Pending(), applies=has_other_scales, hooks=editing_adapter(fold_into_b))
