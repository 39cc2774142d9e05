"""Quantizes the converter's output as it is written, giving the bytes that llama-quantize makes of a lossless file."""

import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portkit.checkpoint.validation.weight_values import explain_value
from portkit.errors import InputError
from portkit.gguf_file.header import GgufTensor, Header, parse_header
from portkit.gguf_file.scan import is_finite
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import tensor_bytes
from portkit.quantization import levels, quantizers
from portkit.quantization.parallel import OrderedWriter
from portkit.quantization.stored_blocks import StoredBlocks
from portkit.runtime.build import ggml_library
from portkit.runtime.planner import plan
from portkit.wrappers.job import ConverterJob
from portkit.wrappers.sink import Receiver, Sink

ALIGNMENT = 32
PIECE = 2**20  # values
Encode = Callable[[Any, int, int], Any]  # gets some rows, the index of their expert, and that of the first row


@dataclass(frozen=True)
class QuantizedOutput:
    """A quantized output to be written, with the header that llama.cpp planned for each shard."""

    job: ConverterJob
    folder: Path  # with the planner's files
    headers: list[Header]

    @classmethod
    def planned(cls, job: ConverterJob, lossless: list[bytes]) -> "QuantizedOutput":
        assert job.quantizing
        folder = Path(tempfile.mkdtemp())
        headers = plan(job.quantizing.folder, lossless, job.quantizing.recipe, folder)
        return cls(job, folder, [parse_header(io.BytesIO(each).read, "The plan") for each in headers])

    @property
    def size(self) -> int:
        return sum(header.end for header in self.headers)

    def header_bytes(self, number: int) -> bytes:
        return (self.folder / str(number)).read_bytes()

    def write(self, number: int, shard: dict[str, Any], sink: Sink) -> None:
        """Quantize and write shard `number` in the output's order. `shard` holds the writer's tensors for it."""
        header = self.headers[number]
        sink.tensors = range(header.padded_end)
        sink.write(self.header_bytes(number))
        with OrderedWriter(sink) as queue:
            for tensor in header.tensors:
                self._put(tensor, shard[tensor.name], queue)
                queue.put(partial(bytes, -tensor.nbytes % ALIGNMENT))
        sink.close()

    def write_tensor(self, tensor: GgufTensor, source: Any, file: Any) -> None:
        """Quantize one of the writer's tensors to `tensor`'s type, and write it."""
        with OrderedWriter(file) as queue:
            self._put(tensor, source, queue)

    def _put(self, tensor: GgufTensor, source: Any, queue: OrderedWriter) -> None:
        kind = source.dtype.name
        source.tensor.tofile(_Rows(tensor, kind, self._encoder(tensor, kind), queue, self.folder))
        source.tensor = None

    def _encoder(self, tensor: GgufTensor, source: str) -> Encode:
        """Return the function that encodes the tensor's rows."""
        if source == tensor.type:
            return lambda rows, *_: rows
        settings, path = self.job.quantizing, self.folder / f"{tensor.name}.importance"
        assert settings
        quantize = quantizers.quantizer(library := ggml_library(settings.folder), source, tensor.type)
        importance = np.fromfile(path, np.float32).reshape(-1, tensor.shape[-1]) if path.exists() else None

        stored = settings.stored and StoredBlocks(settings.stored / tensor.name)

        def encode(rows: Any, expert: int, start: int) -> Any:
            if tensor_type(source).floats and not is_finite(rows.data, source):  # quantizing could hide a NaN or Inf
                raise InputError(explain_value(self.job.checkpoint.tensors, tensor.name, source))
            guide = None if importance is None else importance[expert]
            if stored and stored.folder.exists():
                blocks = np.empty((len(rows), tensor_bytes(tensor.shape[-1:], tensor.type)), np.uint8)
                if (lacking := stored.fill(expert, start, blocks)).any():
                    blocks[lacking] = quantize(rows[lacking], guide)
                return blocks
            blocks = quantize(rows, guide)
            if settings.keeps_levels and tensor_type(tensor.type).holds_source_levels:
                levels.preserve_source_levels(quantizers.to_float32(library, source, rows), blocks, tensor.type)
            return blocks

        return encode


class _Rows(Receiver):
    """A file object that splits a tensor's bytes into batches of one expert's rows, and queues their encoding."""

    def __init__(self, tensor: GgufTensor, source: str, encode: Encode, queue: OrderedWriter, spill: Path):
        super().__init__(spill)
        columns, self.height = (1, 1, *tensor.shape)[:-3:-1]
        self.width, self.most = (
            columns // tensor_type(source).block * tensor_type(source).block_bytes,
            max(1, PIECE // columns),
        )
        self.encode, self.queue, self.done, self.rest = encode, queue, 0, np.empty(0, np.uint8)

    def receive(self, view: memoryview) -> None:
        data = np.frombuffer(view, np.uint8)
        if len(self.rest):  # a row that straddles two pieces
            self.rest, data = (
                np.concatenate([self.rest, data[: (lacking := self.width - len(self.rest))]]),
                data[lacking:],
            )
            if len(self.rest) < self.width:
                return
            self._queue(self.rest[None])
        whole = len(data) // self.width * self.width
        self._queue(data[:whole].reshape(-1, self.width))
        self.rest = data[whole:]

    def _queue(self, rows: Any) -> None:
        while len(rows):
            expert, row = divmod(self.done, self.height)
            count = min(len(rows), self.most, self.height - row)
            self.queue.put(partial(self.encode, rows[:count], expert, row))
            rows, self.done = rows[count:], self.done + count
