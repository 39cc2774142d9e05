"""The runtime scales every LoRA pair by `lora_alpha / rank`, so rsLoRA and `alpha_pattern` are silently wrong.

This patch folds the correction into each pair's B matrix.
"""

import math
from functools import partial
from typing import Any

from portkit.patching import (
    Checkpoint,
    Patch,
    Patterns,
    Pending,
    Sample,
    Upstream,
    current,
    editing_adapter,
    pairs,
    samples,
)


def has_other_scales(checkpoint: Checkpoint) -> bool:
    config = checkpoint.adapter.config if checkpoint.adapter else {}
    return bool(config.get("use_rslora") or config.get("alpha_pattern"))


def fold_into_b(tensors: dict[str, Any]) -> dict[str, Any]:
    from portkit.patching.reference import pattern_keys

    checkpoint = current().checkpoint
    assert checkpoint.adapter
    config, keys = checkpoint.adapter.config, pattern_keys(checkpoint)
    alphas, ranks = Patterns(config.get("alpha_pattern")), Patterns(config.get("rank_pattern"))
    for module, pair in pairs(checkpoint.adapter).items():
        factor = alphas.get(keys[module], config["lora_alpha"]) / config["lora_alpha"]
        if config.get("use_rslora"):
            factor *= math.sqrt(ranks.get(keys[module], config["r"]))
        tensors[pair["B"]] = tensors[pair["B"]].float() * factor
    return tensors


def fixed(upstream: Upstream) -> bool:
    def scales(sample: Sample, module: str, tensor: str, scale: float) -> bool:
        return sample.convert(upstream).adds(tensor, sample.change(module, scale))

    up, experts, square = "model.layers.0.mlp.up_proj", "model.layers.1.mixer.experts", (samples.WIDTH, samples.WIDTH)
    adapt = partial(samples.llama().adapted, {up: square}, lora_alpha=4)  # of rank 2
    # peft names a stack of experts by its parameter, so upstream must match the pattern before the stack is split.
    stacked = samples.nemotron_h().adapted(
        {experts: (samples.EXPERTS, *square)},
        target_parameters=["experts.up_proj"],
        alpha_pattern={"experts.up_proj": 10},
    )
    return (
        scales(adapt(use_rslora=True), up, "blk.0.ffn_up", 4 / math.sqrt(2))
        and scales(adapt(alpha_pattern={r"0\.mlp\.up_proj": 10}), up, "blk.0.ffn_up", 10 / 2)
        and scales(adapt(use_rslora=True, r=8, rank_pattern={"up_proj": 2}), up, "blk.0.ffn_up", 4 / math.sqrt(2))
        and scales(stacked, experts, "blk.1.ffn_up_exps", 10 / 2)
    )


PATCH = Patch(status=Pending(), applies=has_other_scales, hooks=editing_adapter(fold_into_b), fixed=fixed)
