"""Describes the lossless model that is being calibrated, without its values."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from portkit.gguf_file import assembling
from portkit.gguf_file.header import GgufTensor, Header
from portkit.gguf_file.types import tensor_type

HEADS = ("output.weight", "token_embd.weight")  # the second is the head of a model that lacks the first


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := re.search(r"blk\.(\d+)\.", name)) else None


def is_matrix(tensor: GgufTensor) -> bool:
    return len(tensor.shape) > 1 and min(tensor.shape[-2:]) > 1 and not tensor_type(tensor.type).is_integer


@dataclass(frozen=True)
class Layout:
    headers: list[bytes]  # of each shard
    hashes: Path  # a folder, with the hashes of each matrix's rows

    def __reduce__(self) -> tuple[type, tuple[list[bytes], Path]]:
        return Layout, (self.headers, self.hashes)  # without the parsed vocabulary

    @cached_property
    def shards(self) -> list[Header]:
        return list(map(assembling.parse, self.headers))

    @property
    def header(self) -> Header:
        return self.shards[0]

    @cached_property
    def tensors(self) -> dict[str, GgufTensor]:
        return {each.name: each for shard in self.shards for each in shard.tensors}

    @cached_property
    def by_layer(self) -> dict[int | None, list[GgufTensor]]:
        """The matrices of each layer, and under None those outside the layers."""
        layers = defaultdict(list)
        for tensor in filter(is_matrix, self.tensors.values()):
            layers[layer_of(tensor.name)].append(tensor)
        return layers

    def tables(self, width: int) -> list[str]:
        """Return the embedding tables whose rows have this width."""
        return [each.name for each in self.by_layer[None] if "embd" in each.name and each.shape[-1] == width]

    @property
    def draft_layers(self) -> int:
        return int(self.header.setting("nextn_predict_layers") or 0)

    @property
    def depth(self) -> int:
        """The number of layers, without the draft (MTP) layers."""
        return max(1, self.header.layers)

    def count(self, name: str) -> int:
        return math.prod(self.tensors[name].shape)

    @property
    def active_weights(self) -> float:
        """The number of weights that each token passes through."""
        share = (self.header.setting("expert_used_count") or 1) / (self.header.setting("expert_count") or 1)
        return float(sum(self.count(name) * (share if "exps" in name else 1) for name in self.tensors))
