"""Finds which stored tensor each LoRA pair adds to, by running peft on a weightless model. For workers only."""

from collections import Counter
from contextlib import suppress
from typing import Any

import torch

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import pairs
from portkit.checkpoint.merging import Adapted
from portkit.checkpoint.schemes import FLOATS
from portkit.reference import modeling
from portkit.reference.loading import quick_patterns
from portkit.reference.modeling import short


def plan(base: Checkpoint, adapter: Adapter) -> dict[str, Adapted] | None:
    """Return the LoRA update for each stored tensor, or None if peft must merge because a pair is not a plain sum."""
    if not (layers := _adapted_layers(base, adapter)) or {*map(short, pairs(adapter))} != layers.keys():
        return None
    counts, stored = Counter(map(short, base.tensors)), {short(name): name for name in base.tensors}
    saved = {short(name): info for name, info in adapter.tensors.items() if name.endswith(".base_layer.weight")}
    updates = {}
    for module, pair in pairs(adapter).items():
        if counts[name := f"{short(module)}.weight"] != 1:  # transformers renames, joins or splits it as it loads
            return None
        (scale, transposed, shape), a, b = layers[short(module)], adapter.tensors[pair["A"]], adapter.tensors[pair["B"]]
        weight = saved.pop(name, base.tensors[stored[name]])
        rank, (rows, columns) = shape[0], shape[1:][:: -1 if transposed else 1]
        if weight.dtype not in FLOATS or (weight.shape, a.shape, b.shape) != (shape[1:], (rank, columns), (rows, rank)):
            return None
        updates[stored[name]] = Adapted(weight, a, b, scale, transposed)
    return None if saved else updates


def _adapted_layers(base: Checkpoint, adapter: Adapter) -> dict[str, tuple[float, bool, tuple[int, ...]]]:
    """Return (scale, transposed, (rank, *weight shape)) for each module that peft adapts."""
    import peft
    from peft.tuners import lora

    if (model := modeling.skeleton(base)) is None:
        return {}
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers: dict[str, Any] = {}
    with suppress(Exception), torch.device("meta"), quick_patterns():  # peft's own merge will report any error
        config = peft.LoraConfig.from_peft_type(**adapter.config | {"peft_type": "LORA", "init_lora_weights": True})
        for name, layer in peft.inject_adapter_in_model(config, model).named_modules():
            if isinstance(layer, lora.LoraLayer):
                if type(layer) not in (lora.Linear, lora.Embedding) or uses[id(weight := layer.base_layer.weight)] != 1:
                    return {}
                transposed = isinstance(layer, lora.Embedding) or layer.fan_in_fan_out
                layers[short(name)] = (layer.scaling["default"], transposed, (layer.r["default"], *weight.shape))
        return layers
    return {}
