"""compressed-tensors keeps KV-cache scales on the attention module, where upstream silently drops them."""

import re
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending

SCALE = re.compile(r"(self_attn|mixer)\.([kv])_scale$")


def has_scales(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any(map(SCALE.search, checkpoint.tensors))


def move_to_projections(original: Original, model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {SCALE.sub(r"\1.\2_proj.\2_scale", name): load for name, load in original(*args, **kwargs).items()}


PATCH = Patch(status=Pending(), applies=has_scales, hooks={"ModelBase.index_tensors": move_to_projections})
