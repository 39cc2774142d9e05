"""Gives the tensors that the converter has planned, as they are before it rounds them, in any order."""

import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from portkit.gguf_file.header import GgufTensor, Header, parse_header
from portkit.gguf_file.model import piece_sizes
from portkit.gguf_file.scan import Stream
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import tensor_bytes
from portkit.patching import Original, Upstream, hooked, lazy_tensors
from portkit.quantization.encoders import NAMES
from portkit.quantization.parallel import in_order
from portkit.system.private_apis import replaced
from portkit.wrappers.sink import chunks_of

# The converter's functions that read the output type only to choose each tensor's type, or to name the file.
CHOOSE_TYPES = ("prepare_tensors", "tensor_force_quant", "set_gguf_parameters", "prepare_metadata")


@dataclass(frozen=True)
class _Floats:
    """The array that the converter passed to its quantizer."""

    values: Any


class Unrounded:
    """Hooks the converter's quantizers, and remembers what each of their results is made from."""

    def __init__(self) -> None:
        self.sources: dict[int, tuple[Any, Any]] = {}  # by the result's id; holding the result keeps the id unique
        self.planned = False  # after that, the quantizer only gets pieces that are being written
        self.depends_on_type = False  # whether a conversion to f32 might give other values or metadata

    @contextmanager
    def recording(self, upstream: Upstream) -> Iterator[None]:
        base = upstream["ModelBase"]

        def read_type(model: Any) -> Any:
            reader = sys._getframe(1).f_code
            chooses = reader.co_name in CHOOSE_TYPES or reader.co_qualname == "ModelBase.__init__"
            self.depends_on_type |= not (chooses and Path(reader.co_filename).is_relative_to(upstream.root))
            return vars(model)["ftype"]

        with ExitStack() as stack:
            stack.enter_context(
                replaced(base, "ftype", property(read_type, lambda model, value: vars(model).update(ftype=value)))
            )
            stack.enter_context(hooked(upstream["gguf.quants"], "quantize", self._quantize))
            if chunked := getattr(upstream["gguf"], "LazyChunkedTensor", None):  # older commits don't have it
                stack.enter_context(hooked(chunked, "quantize", self._quantize_in_chunks))
            yield

    def _quantize(self, original: Original, data: Any, qtype: Any) -> Any:
        result = original(data, qtype)
        if not self.planned:
            self.sources[id(result)] = result, _Floats(lazy_tensors.copy(data))
        return result

    def _quantize_in_chunks(self, original: Original, data: Any, qtype: Any) -> Any:
        result = original(qtype)
        self.sources[id(result)] = result, original(type(qtype).F32)
        return result

    def model(self, writer: Any, headers: list[bytes], folder: Path) -> "LosslessModel":
        """Return the writer's planned model. `headers` are those of its shards, and `folder` takes temporary files."""
        parsed = [parse_header(io.BytesIO(each).read, "The lossless conversion") for each in headers]
        planned = {name: info.tensor for shard in writer.tensors for name, info in shard.items()}
        tensors, sources = {}, {}
        for tensor in (tensor for header in parsed for tensor in header.tensors):
            if known := self.sources.get(id(value := planned[tensor.name])):
                tensor = replace(tensor, type="F32", nbytes=tensor_bytes(tensor.shape, "F32"))
            tensors[tensor.name] = tensor
            sources[tensor.name] = known[1] if known else lazy_tensors.copy(value) if _keeps_values(value) else value
        self.sources.clear()
        self.planned = True
        return LosslessModel(parsed[0], headers, tensors, sources, folder, self.depends_on_type)


@dataclass(frozen=True)
class LosslessModel:
    header: Header  # the first shard's, as the converter planned it
    headers: list[bytes]  # of every shard
    tensors: dict[str, GgufTensor]  # F32, except those that the converter packs by itself
    sources: dict[str, Any]
    folder: Path
    depends_on_type: bool

    @property
    def is_lossless(self) -> bool:
        """Whether this is what a conversion to f32 gives, whichever type the converter was asked for."""
        return not self.depends_on_type and all(tensor_type(each.type).is_lossless for each in self.tensors.values())

    def pieces(self, name: str) -> Iterator[tuple[str, Any]]:
        """Yield a tensor's bytes in the pieces that `GgufModel.pieces` has, each with its type.

        An F32 tensor may come in the 16-bit type that holds its values exactly.
        """
        tensor, source = self.tensors[name], self.sources[name]
        if isinstance(source, _Floats):
            counts = (size // 4 for size in piece_sizes(tensor))
            for piece in _cut(in_order(lazy_tensors.Pieces(1).of(lazy_tensors.copy(source.values))), counts):
                piece = piece if piece.dtype in NAMES else piece.float()
                yield NAMES[piece.dtype], piece.view(torch.uint8).numpy()
            return
        if _keeps_values(source):
            chunks: Iterable[Any] = [
                np.ascontiguousarray(lazy_tensors.evaluate(lazy_tensors.copy(source))).reshape(-1).view(np.uint8)
            ]
        else:
            chunks = chunks_of(source.tofile, self.folder)
        stream = Stream(map(memoryview, chunks))
        yield from ((tensor.type, np.frombuffer(stream.read(size), np.uint8)) for size in piece_sizes(tensor))


def _keeps_values(tensor: Any) -> bool:
    """Return whether the tensor would stay in memory once it has been written."""
    return lazy_tensors.is_lazy(tensor) and "tofile" not in vars(tensor)


def _cut(flat_tensors: Iterator[Any], counts: Iterable[int]) -> Iterator[Any]:
    """Yield the same values, in pieces of these sizes."""
    rest = torch.empty(0)
    for count in counts:
        parts = []
        while count:
            rest = rest if len(rest) else next(flat_tensors)
            parts.append(rest[:count])
            rest, count = rest[count:], count - len(parts[-1])
        yield torch.cat(parts) if parts[1:] else parts[0]


def headers_of(model: LosslessModel, _: object) -> list[bytes]:
    """A consumer that reads no tensor."""
    return model.headers
