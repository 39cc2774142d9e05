"""Finds which stored tensor each LoRA pair adds to, by running peft on a weightless model. For workers only."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import torch

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import pairs
from portkit.checkpoint.merging import Adapted, AdaptedExperts
from portkit.checkpoint.schemes import FLOATS
from portkit.reference import modeling
from portkit.reference.loading import quick_patterns
from portkit.reference.modeling import short
from portkit.system.private_apis import peft_stack_has_inputs_first


@dataclass(frozen=True)
class Layer:
    """What peft has made of one adapted module."""

    weight: str  # the short name of the parameter that it adds to
    shape: tuple[int, ...]
    rank: int
    scale: float
    transposed: bool  # the parameter's last two axes are (inputs, outputs)

    @property
    def pair_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        (outputs, inputs), rank = self.shape[-2:][:: -1 if self.transposed else 1], self.rank * prod(self.shape[:-2])
        return (rank, inputs), (outputs, rank)


def plan(base: Checkpoint, adapter: Adapter) -> dict[str, Adapted] | None:
    """Return the LoRA update for each stored tensor, or None if peft must merge because a pair is not a plain sum."""
    layers = _adapted_layers(base, adapter)
    if not layers or {*map(_key, pairs(adapter))} != layers.keys():
        return None
    counts, stored = Counter(map(short, base.tensors)), {short(name): name for name in base.tensors}
    saved = {short(name): info for name, info in adapter.tensors.items() if name.endswith(".base_layer.weight")}
    updates: dict[str, Adapted] = {}
    for module, pair in pairs(adapter).items():
        layer, a, b = layers[_key(module)], adapter.tensors[pair["A"]], adapter.tensors[pair["B"]]
        if counts[layer.weight] != 1:  # transformers renames, joins or splits it as it loads
            return None
        weight = saved.pop(layer.weight, base.tensors[stored[layer.weight]])
        if weight.dtype not in FLOATS or (weight.shape, a.shape, b.shape) != (layer.shape, *layer.pair_shapes):
            return None
        recipe = AdaptedExperts if len(layer.shape) == 3 else Adapted
        updates[stored[layer.weight]] = recipe(weight, a, b, layer.scale, layer.transposed)
    return None if saved else updates


def _key(module: str) -> tuple[str, int]:
    """peft wraps a module once for each of its adapted parameters, so the depth tells their pairs apart."""
    return short(module), module.count(".base_layer")


def _adapted_layers(base: Checkpoint, adapter: Adapter) -> dict[tuple[str, int], Layer]:
    """Return each module that peft adapts, or nothing if one of them is not a plain sum."""
    import peft
    from peft.tuners import lora

    if (model := modeling.skeleton(base)) is None:
        return {}
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    shapes = {short(name): info.shape for name, info in base.tensors.items()}
    # transformers transposes some families' stacks as it loads them, which a square one wouldn't show.
    stacks = {short(name): each.shape for name, each in model.named_parameters() if each.ndim == 3}
    has_stacks_as_stored = all(shapes.get(name) == shape for name, shape in stacks.items())
    layers = {}
    with suppress(Exception), torch.device("meta"), quick_patterns():  # peft's own merge will report any error
        config = peft.LoraConfig.from_peft_type(**adapter.config | {"peft_type": "LORA", "init_lora_weights": True})
        for name, layer in peft.inject_adapter_in_model(config, model).named_modules():
            if not isinstance(layer, lora.LoraLayer):
                continue
            if type(layer) in (lora.Linear, lora.Embedding):
                part, weight = "weight", layer.base_layer.weight
                transposed = isinstance(layer, lora.Embedding) or layer.fan_in_fan_out
            elif type(layer) is lora.ParamWrapper and has_stacks_as_stored and layer.get_param().ndim == 3:
                part, weight, transposed = layer.parameter_name, layer.get_param(), peft_stack_has_inputs_first(layer)
            else:
                return {}
            if uses[id(weight)] != 1:
                return {}
            facts = (tuple(weight.shape), layer.r["default"], layer.scaling["default"], transposed)
            layers[_key(name)] = Layer(f"{short(name)}.{part}", *facts)
        return layers
    return {}
