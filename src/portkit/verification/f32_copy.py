"""Makes a copy of a GGUF with the same metadata and all weights in F32, in memory if it fits, for llama.cpp to run.

Filled with the lossless conversion's values, it is the model that the file was quantized from. Filled with the file's
own values, it runs without the noise of quantized activations.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portkit.gguf_file.model import GgufModel, decode
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import tensor_bytes, write_header
from portkit.system.files import memory_file


@dataclass(frozen=True)
class F32Copy:
    path: Path
    offsets: dict[str, int]

    @contextmanager
    def writing(self, name: str) -> Iterator[Any]:
        with self.path.open("r+b") as file:
            file.seek(self.offsets[name])
            yield file

    def fill(self, model: GgufModel, names: Iterable[str]) -> None:
        """Write the named tensors of `model` into the copy, dequantized."""
        for name in names:
            tensor = model.tensors[name][1]
            with self.writing(name) as file:
                file.writelines(
                    piece if tensor_type(tensor.type).is_integer else decode(piece, tensor)
                    for piece in model.pieces(name)
                )


@contextmanager
def f32_copy(model: GgufModel, scratch: Path) -> Iterator[F32Copy]:
    """Yield a copy that has only its header. The caller writes the weights."""
    tensors = [
        each if tensor_type(each.type).is_integer else replace(each, type="F32") for _, each in model.tensors.values()
    ]
    max_bytes = 2 * model.header.length + sum(tensor_bytes(each.shape, each.type) + 256 for each in tensors)
    with memory_file(max_bytes, scratch) as path:
        yield F32Copy(path, write_header(path, model.header, tensors))
