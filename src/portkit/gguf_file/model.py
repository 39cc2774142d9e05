"""A whole model, however many shards it has, and its values a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.gguf_file.header import GgufTensor, Header, read_header, shards
from portkit.gguf_file.types import tensor_type
from portkit.upstream import gguf_py

PIECE = 2**20  # values


@dataclass(frozen=True)
class GgufModel:
    first: Path
    header: Header  # the first shard's, which has the metadata
    tensors: dict[str, tuple[Path, GgufTensor]]

    @classmethod
    def read(cls, path: Path) -> "GgufModel":
        headers = {file: read_header(file) for file in shards(path)}
        tensors = {each.name: (file, each) for file, header in headers.items() for each in header.tensors}
        return cls(*next(iter(headers.items())), tensors)

    def stored_metadata(self) -> dict[str, bytes]:
        """Each key with its type and value. How a model is split is no part of it."""
        with self.first.open("rb") as file:
            raw = file.read(self.header.length)
        return {key: raw[slice(*span)] for key, span in self.header.spans.items() if not key.startswith("split.")}

    def pieces(self, name: str) -> Iterator[bytes]:
        path, tensor = self.tensors[name]
        with path.open("rb") as file:
            file.seek(tensor.offset)
            yield from map(file.read, piece_sizes(tensor))


def width(tensor: GgufTensor) -> int:
    return next((side for side in reversed(tensor.shape) if side != 1), 1)


def same_shape(first: GgufTensor, second: GgufTensor) -> bool:
    """Converters differ in whether they keep an axis of length 1."""
    return [side for side in first.shape if side != 1] == [side for side in second.shape if side != 1]


def piece_sizes(tensor: GgufTensor) -> Iterator[int]:
    """In bytes. Tensors of the same shape are cut at the same rows, whatever their types."""
    rows, step = math.prod(tensor.shape) // max(1, width(tensor)), max(1, PIECE // max(1, width(tensor)))
    return (min(step, rows - start) * (tensor.nbytes // rows) for start in range(0, rows, step))


def decode(data: bytes | memoryview, tensor: GgufTensor, dtype: str = "f4") -> Any:
    """A piece as rows of floats. It raises NotImplementedError for a type that gguf-py can't decode."""
    import numpy as np

    if plain := tensor_type(tensor.type).numpy:
        values = np.frombuffer(data, plain)
    else:
        quants, number = gguf_py.quants(), tensor_type(tensor.type).number
        if number < 0:
            raise NotImplementedError(tensor.type)
        with np.errstate(all="ignore"):
            values = quants.dequantize(np.frombuffer(data, np.uint8), quants.GGMLQuantizationType(number))
    return values.astype(dtype, copy=False).reshape(-1, width(tensor))
