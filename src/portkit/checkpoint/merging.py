"""Merges LoRA pairs into a checkpoint lazily: each is added to its weight when that is read."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from portkit.checkpoint.model import OTHER_TOWERS, Adapter, Checkpoint, Read, TensorInfo, text_level
from portkit.checkpoint.shrink import with_settings
from portkit.errors import InputError
from portkit.upstream.atlas import is_per_layer

LAYER = re.compile(r"(?:^|\.)(?:layers?|h)\.(\d+)\.")


@dataclass(frozen=True)
class Adapted:
    weight: TensorInfo
    a: TensorInfo
    b: TensorInfo
    scale: float
    transposed: bool  # the weight is stored as (inputs, outputs)

    def rows(self, read: Read, start: int, stop: int) -> Any:
        """Return merged rows. They are summed in float64, so a CPU's summation order rarely changes the float32."""
        rows = slice(start, stop)
        left, right = (
            (read(self.a, columns=rows).T, read(self.b).T) if self.transposed else (read(self.b, rows), read(self.a))
        )
        total = (left.astype("f8") * self.scale) @ right.astype("f8")
        total += read(self.weight, rows)
        return total.astype("f4")


@dataclass(frozen=True)
class AdaptedExperts(Adapted):
    """A stack of experts with peft's one pair for all: A has each expert's rows in turn, and B interleaves them."""

    def rows(self, read: Read, start: int, stop: int) -> Any:
        import numpy as np

        (experts, height, _), pieces = self.weight.shape, []
        rank = self.a.shape[0] // experts
        for expert in range(start // height, -(-stop // height)):
            a, b = read(self.a, slice(expert * rank, (expert + 1) * rank)), read(self.b)[:, expert::experts]
            left, right = (a.T, b.T) if self.transposed else (b, a)
            rows = slice(max(start - expert * height, 0), stop - expert * height)
            pieces.append((left[rows].astype("f8") * self.scale) @ right.astype("f8"))
        return (np.concatenate(pieces) + read(self.weight, slice(start, stop))).astype("f4")


def with_pairs(base: Checkpoint, pairs: dict[str, Adapted]) -> Checkpoint:
    merged = {
        name: TensorInfo(name, pair.weight.file, "F32", pair.weight.shape, recipe=pair) for name, pair in pairs.items()
    }
    return replace(base, tensors=base.tensors | merged, derived=True)


def with_replicated_layers(base: Checkpoint, adapter: Adapter) -> tuple[Checkpoint, Adapter]:
    """Return the base with its layers as peft's layer_replication has them, and the adapter without that option."""
    ranges, depth = adapter.config.get("layer_replication"), base.settings.get("num_hidden_layers")
    if not ranges or type(depth) is not int:
        return base, adapter
    try:
        order = [range(depth)[layer] for start, stop in ranges for layer in range(start, min(stop, depth + 1))]
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"layer_replication must list ranges within the base's {depth} layers. Fix it.") from error
    tensors: dict[str, TensorInfo] = {}
    for name, info in base.tensors.items():
        if (match := LAYER.search(name)) and not OTHER_TOWERS.search(name) and int(match[1]) < depth:
            places = (new for new, old in enumerate(order) if old == int(match[1]))
            tensors |= {f"{name[: match.start(1)]}{new}{name[match.end(1) :]}": info for new in places}
        else:
            tensors[name] = info
    lists = {key: value for key, value in text_level(base.config).items() if is_per_layer(value, depth)}
    settings = {key: [value[layer] for layer in order] for key, value in lists.items()} | {
        "num_hidden_layers": len(order)
    }
    config = adapter.config | {"layer_replication": None}
    return (
        replace(base, tensors=tensors, derived=True).with_config(with_settings(base.config, settings)),
        replace(adapter, config=config, texts=adapter.texts | {"adapter_config.json": json.dumps(config)}),
    )
