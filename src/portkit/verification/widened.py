"""A copy of a GGUF with its own metadata and every weight in F32, for llama.cpp to run. It lies in memory if it fits.

Given the lossless conversion's values, it is the model that the file was quantized from. Given the file's own, it runs
without the noise of quantized activations.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.gguf_file.model import Model, decode
from portkit.gguf_file.types import is_integer, tensor_type
from portkit.system.files import spare_file

VERSION = 3  # of GGUF


@dataclass(frozen=True)
class Widened:
    path: Path
    offsets: dict[str, int]

    @contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        with self.path.open("r+b") as file:
            file.seek(self.offsets[name])
            yield file

    def fill(self, model: Model, names: Iterable[str]) -> None:
        """With the file's own values."""
        for name in names:
            tensor = model.tensors[name][1]
            with self.writing(name) as file:
                file.writelines(
                    piece if is_integer(tensor.type) else decode(piece, tensor) for piece in model.pieces(name)
                )


@contextmanager
def widened(model: Model, scratch: Path) -> Iterator[Widened]:
    """Its weights are yet to be written."""
    alignment, table, offsets, end = model.header.metadata.get("general.alignment", 32), [], {}, 0
    for name, (_, tensor) in model.tensors.items():
        kind, text = (
            tensor_type(tensor.type if is_integer(tensor.type) else "F32"),
            name.encode(errors="surrogateescape"),
        )
        layout = f"<Q{len(text)}sI{len(tensor.shape)}QIQ"
        table.append(struct.pack(layout, len(text), text, len(tensor.shape), *tensor.shape[::-1], kind.number, end))
        offsets[name] = end
        end += -(-math.prod(tensor.shape) * kind.block_bytes // alignment) * alignment
    entries = model.stored_metadata().values()
    header = b"".join([b"GGUF", struct.pack("<IQQ", VERSION, len(table), len(entries)), *entries, *table])
    start = -(-len(header) // alignment) * alignment
    with spare_file(start + end, scratch) as path:
        with path.open("r+b") as file:
            file.write(header)
        yield Widened(path, {name: start + offset for name, offset in offsets.items()})
