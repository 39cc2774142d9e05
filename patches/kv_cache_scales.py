"""compressed-tensors keeps KV-cache scales on the attention module, where upstream silently drops them."""

import re
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Sample, Upstream, samples, weight

SCALE = re.compile(r"(self_attn|mixer)\.([kv])_scale$")


def has_scales(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any(map(SCALE.search, checkpoint.tensors))


def move_to_projections(original: Original, model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return {SCALE.sub(r"\1.\2_proj.\2_scale", name): load for name, load in original(*args, **kwargs).items()}


def fixed(upstream: Upstream) -> bool:
    def keeps(sample: Sample, attention: str, block: str) -> bool:
        scales = {f"{attention}.{kind}_scale": weight(1).abs() for kind in "kv"}
        written = sample.with_tensors(scales).convert(upstream).tensors
        return all(f"{block}.attn_{kind}.{kind}_scale" in written for kind in "kv")

    llama, nemotron = samples.llama(), samples.nemotron_h()
    return keeps(llama, "model.layers.0.self_attn", "blk.0") and keeps(nemotron, "backbone.layers.2.mixer", "blk.2")


PATCH = Patch(status=Pending(), applies=has_scales, hooks={"ModelBase.index_tensors": move_to_projections}, fixed=fixed)
