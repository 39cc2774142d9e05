"""Quantizes or copies a GGUF's tensors into a new file, and compares every row with the input's. For workers only."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portkit.errors import InputError
from portkit.gguf_file.header import GgufTensor, Header
from portkit.gguf_file.model import PIECE, GgufModel
from portkit.gguf_file.scan import Scan, is_finite, scan
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import tensor_bytes
from portkit.quantization.parallel import in_order
from portkit.quantization.quantizers import quantizer, to_float32
from portkit.quantization.row_errors import RowErrors
from portkit.system.worker import server

Place = tuple[Path, GgufTensor]
WrittenRows = tuple[GgufTensor, range, RowErrors]  # the output's tensor, the rows, and their errors


def _row_bytes(tensor: GgufTensor) -> int:
    return tensor_bytes(tensor.shape[-1:], tensor.type)


def _read(place: Place, rows: range) -> Any:
    (path, tensor), width = place, _row_bytes(place[1])
    return np.fromfile(path, np.uint8, len(rows) * width, offset=tensor.offset + rows.start * width).reshape(-1, width)


@dataclass(frozen=True)
class _Writer:
    importances: Path  # the planner's folder
    library: Path | None  # libggml-base, unless every tensor is copied
    compares: bool
    has_imatrix: bool

    def jobs(self, source: Place, target: Place) -> Iterator[Callable[[], WrittenRows]]:
        """Yield a job for each batch of one expert's rows."""
        tensor, path = target[1], self.importances / f"{target[1].name}.importance"
        columns, height = (1, 1, *tensor.shape)[:-3:-1]
        importance = (
            np.fromfile(path, np.float32).reshape(-1, columns)
            if tensor.type != source[1].type and path.exists()
            else None
        )
        for expert in range(math.prod(tensor.shape[:-2]) if tensor.nbytes else 0):
            rows = range(expert * height, (expert + 1) * height)
            for start in range(0, height, step := max(1, PIECE // columns)):
                guide = None if importance is None else importance[expert]
                yield partial(self._write, source, target, rows[start : start + step], guide)

    def _write(self, source: Place, target: Place, rows: range, guide: Any) -> WrittenRows:
        (path, tensor), kind, data = target, source[1].type, _read(source, rows)
        errors, blocks = RowErrors(tensor.type, self.has_imatrix), data
        if kind != tensor.type:
            assert self.library
            if tensor_type(kind).floats and not is_finite(data.data.cast("B"), kind):  # quantizing could hide it
                raise InputError(
                    f"{tensor.name} in {source[0].name} has a NaN or an Inf. Convert or download it again."
                )
            blocks = quantizer(self.library, kind, tensor.type)(data, guide)
        with path.open("r+b") as file:
            file.seek(tensor.offset + rows.start * _row_bytes(tensor))
            file.write(blocks)
        if self.compares and self.library and kind != tensor.type:
            errors.add(to_float32(self.library, tensor.type, _read(target, rows)), to_float32(self.library, kind, data))
        elif self.compares and not np.array_equal(_read(target, rows), data):
            errors.count, errors.wrong, errors.first_wrong = len(rows), 1, [0]
        return tensor, rows, errors


def write_tensors(
    model: GgufModel,
    shards: dict[Path, Header],
    importances: Path,
    library: Path | None,
    compares: bool,
    has_imatrix: bool,
) -> tuple[dict[Path, Scan], dict[str, str]]:
    """Fill in the tensors of the output's shards.

    Return each shard's scan, and the fault of each tensor that is further from the input than its type explains.
    """
    writer = _Writer(importances, library, compares, has_imatrix)
    tensors = [tensor for header in shards.values() for tensor in header.tensors]
    errors = {tensor.name: RowErrors(tensor.type, has_imatrix) for tensor in tensors}
    server.send("planned", sum(tensor.nbytes for tensor in tensors))

    def write_and_read_back(path: Path) -> Iterator[memoryview]:
        """Write one shard's tensors, and yield the file's bytes as they become final."""
        in_file_order = sorted(shards[path].tensors, key=lambda tensor: tensor.offset)
        jobs = (job for each in in_file_order for job in writer.jobs(model.tensors[each.name], (path, each)))
        with path.open("rb", buffering=0) as file:  # a buffer would read ahead, into rows that aren't written yet
            # The header comes before any job runs, or `scan` would report that job's error as a damaged header.
            yield memoryview(file.read(shards[path].length))
            for tensor, rows, batch in in_order(jobs):
                errors[tensor.name].extend(batch)
                server.send("wrote", len(rows) * _row_bytes(tensor))
                yield memoryview(file.read(tensor.offset + rows.stop * _row_bytes(tensor) - file.tell()))
            yield memoryview(file.read())

    scans = {path: scan(path, write_and_read_back(path)) for path in shards}
    return scans, {name: f"{each.kind}, {each.fault}" for name, each in errors.items() if each.fault}


class _StoredModel:
    """Gives a GGUF's tensors as `wrappers.lossless_model` gives the converter's."""

    def __init__(self, model: GgufModel) -> None:
        self.model, self.tensors = model, {name: tensor for name, (_, tensor) in model.tensors.items()}

    def pieces(self, name: str) -> Iterator[tuple[str, Any]]:
        return ((self.tensors[name].type, np.frombuffer(bytearray(each), np.uint8)) for each in self.model.pieces(name))


def consume(model: GgufModel, consumer: Callable[[Any, None], Any]) -> Any:
    return consumer(_StoredModel(model), None)
