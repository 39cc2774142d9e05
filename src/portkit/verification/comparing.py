"""Feeds lossless tensors to llama.cpp as it asks for them, and compares the GGUF's with them in the same pass."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portkit.gguf_file.header import GgufTensor
from portkit.gguf_file.model import GgufModel, decode, same_shape, width
from portkit.gguf_file.types import tensor_type
from portkit.quantization.parallel import in_order
from portkit.quantization.quantizers import to_float32
from portkit.quantization.row_errors import RowErrors
from portkit.verification.tensors import Comparison
from portkit.wrappers.lossless_model import LosslessModel

Send = Callable[[str, Any], None]


class Comparer:
    """Reads each lossless tensor once, both to compare the file's with it and to hand it to llama.cpp.

    The file's bytes are decoded by ggml, or without its library by gguf-py, and never by portkit's own encoders.
    """

    def __init__(
        self, model: GgufModel, lossless: LosslessModel, ggml: Path | None, done: Callable[[int], None]
    ) -> None:
        self.model, self.lossless, self.ggml, self.done = model, lossless, ggml, done
        self.has_imatrix = any(key.startswith("quantize.imatrix") for key in model.header.metadata)
        pairs = {name: tensor for tensor in lossless.tensors.values() for name in self._counterparts(tensor)}
        matched = {tensor.name for tensor in pairs.values()}
        unmatched = [name for name in lossless.tensors if name not in matched]
        self.result = Comparison(lossless.header.metadata, pairs, unmatched=unmatched)
        self.waiting = dict.fromkeys(pairs)

    def _counterparts(self, tensor: GgufTensor) -> list[str]:
        """Return the names of the file's tensors that should hold the values of this lossless tensor."""
        names, scale, stored = [tensor.name], tensor.name.removesuffix("weight") + "scale", self.model.tensors
        if (scale in self.lossless.tensors) != (scale in stored):  # one side folded it into the weight
            return []
        if tensor.name == "token_embd.weight" and "output.weight" not in self.lossless.tensors:
            names.append("output.weight")  # older converters store a tied head twice
        return [name for name in names if name in stored and same_shape(stored[name][1], tensor)]

    def feed(self, name: str, send: Send) -> None:
        """Send the lossless values of one of the file's tensors, if it has any, and compare the two the first time."""
        if not (source := self.result.compared.get(name)):
            deque(self.model.pieces(name), maxlen=0)  # the file's own will be read, so they have to be written
            return
        stored = self.model.tensors[name][1]
        is_float = all(tensor_type(each.type).numpy in (None, "<f2", "<f4") for each in (source, stored))

        def lossless_pieces() -> Iterator[tuple[str, Any]]:
            for kind, data in self.lossless.pieces(source.name):
                if is_float:
                    send(kind, data)
                yield kind, data

        if name not in self.waiting:
            deque(lossless_pieces(), maxlen=0)
            return
        errors = RowErrors(stored.type, self.has_imatrix)
        pairs = zip(lossless_pieces(), self.model.pieces(name), strict=True)
        for piece in in_order(partial(self._compare, stored, source, *each, data) for each, data in pairs):
            errors.extend(piece)
        del self.waiting[name]
        self.result.faults |= {name: f"{stored.type}, {errors.fault}"} if errors.fault else {}
        self.result.worst = max(self.result.worst, errors.worst)
        self.done(stored.nbytes)

    def _compare(self, stored: GgufTensor, source: GgufTensor, kind: str, expected: Any, data: bytes) -> RowErrors:
        errors, actual = RowErrors(stored.type, self.has_imatrix), np.frombuffer(data, np.uint8)
        if kind == stored.type and np.array_equal(actual, expected):
            errors.count = len(data) // tensor_type(kind).block_bytes * tensor_type(kind).block // width(stored)
        else:
            errors.add(self._decode(actual, stored), self._decode(expected, replace(source, type=kind)), source.type)
        return errors

    def _decode(self, data: Any, tensor: GgufTensor) -> Any:
        if self.ggml and tensor_type(tensor.type).errors and tensor.type != "F64":
            return to_float32(self.ggml, tensor.type, data[None]).reshape(-1, width(tensor))
        return decode(data, tensor)

    def finish(self) -> Comparison:
        """Compare the tensors that llama.cpp hasn't asked for."""
        for name in list(self.waiting):
            self.feed(name, lambda *_: None)
        faults = self.result.faults
        return replace(self.result, faults={name: faults[name] for name in self.result.compared if name in faults})
