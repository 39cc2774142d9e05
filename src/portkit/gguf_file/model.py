"""Reads a GGUF model across all its shards, and decodes its tensors a few rows at a time."""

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

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for _, tensor in self.tensors.values())

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors.values())

    def stored_metadata(self) -> dict[str, bytes]:
        """Return the raw bytes of each metadata entry (key, type and value), except for the `split.*` keys."""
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
    """Return whether two shapes match, ignoring axes of length 1, which only some converters keep."""
    return [side for side in first.shape if side != 1] == [side for side in second.shape if side != 1]


def piece_sizes(tensor: GgufTensor) -> Iterator[int]:
    """Yield the byte size of each piece of a tensor. Tensors of one shape split at the same rows, whatever the type."""
    rows, step = math.prod(tensor.shape) // max(1, width(tensor)), max(1, PIECE // max(1, width(tensor)))
    return (min(step, rows - start) * (tensor.nbytes // rows) for start in range(0, rows, step))


def decode(data: bytes | memoryview, tensor: GgufTensor, dtype: str = "f4") -> Any:
    """Decode a piece of a tensor into rows of floats. Raise NotImplementedError if gguf-py can't decode its type."""
    import numpy as np

    if numpy_dtype := tensor_type(tensor.type).numpy:
        values = np.frombuffer(data, numpy_dtype)
    else:
        quants, number = gguf_py.module("quants"), tensor_type(tensor.type).number
        if number < 0:
            raise NotImplementedError(tensor.type)
        with np.errstate(all="ignore"):
            values = quants.dequantize(np.frombuffer(data, np.uint8), quants.GGMLQuantizationType(number))
    return values.astype(dtype, copy=False).reshape(-1, width(tensor))
