"""Quantizes or copies a GGUF's tensors into a new file, and compares every row with the input's. For workers only."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from portkit.checks import Findings
from portkit.errors import InputError
from portkit.gguf_file.header import GgufTensor
from portkit.gguf_file.model import PIECE, GgufModel
from portkit.gguf_file.scan import is_finite
from portkit.gguf_file.types import tensor_type
from portkit.gguf_file.writing import tensor_bytes
from portkit.options import Options
from portkit.quantization.parallel import in_order
from portkit.quantization.quantizers import quantizer, to_float32
from portkit.quantization.row_errors import RowErrors
from portkit.system.worker import server
from portkit.wrappers.plan import check_imatrix, check_patterns

Place = tuple[Path, GgufTensor]


def check_options(model: GgufModel, options: Options) -> None:
    findings, matrices = Findings(), [name for name, (_, tensor) in model.tensors.items() if tensor.shape[1:]]
    check_patterns(matrices, options.tensor_types, findings)
    if options.imatrix:
        check_imatrix(matrices, model.header.count("nextn_predict_layers"), options.imatrix, findings)
    findings.raise_problems()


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

    def jobs(self, source: Place, target: Place) -> Iterator[Callable[[], tuple[GgufTensor, int, RowErrors]]]:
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

    def _write(self, source: Place, target: Place, rows: range, guide: Any) -> tuple[GgufTensor, int, RowErrors]:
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
        return tensor, blocks.nbytes, errors


def write_tensors(
    model: GgufModel,
    targets: dict[str, Place],
    importances: Path,
    library: Path | None,
    compares: bool,
    has_imatrix: bool,
) -> dict[str, str]:
    """Fill in the output's tensors. Return the fault of each that is further from the input than its type explains."""
    writer = _Writer(importances, library, compares, has_imatrix)
    errors = {name: RowErrors(tensor.type, has_imatrix) for name, (_, tensor) in targets.items()}
    server.send("planned", sum(tensor.nbytes for _, tensor in targets.values()))
    jobs = (job for name, target in targets.items() for job in writer.jobs(model.tensors[name], target))
    for tensor, count, batch in in_order(jobs):
        errors[tensor.name].extend(batch)
        server.send("wrote", count)
    return {name: f"{each.kind}, {each.fault}" for name, each in errors.items() if each.fault}


class _StoredModel:
    """Gives a GGUF's tensors as `wrappers.lossless_model` gives the converter's."""

    def __init__(self, model: GgufModel) -> None:
        self.model, self.tensors = model, {name: tensor for name, (_, tensor) in model.tensors.items()}

    def pieces(self, name: str) -> Iterator[tuple[str, Any]]:
        return ((self.tensors[name].type, np.frombuffer(bytearray(each), np.uint8)) for each in self.model.pieces(name))


def consume(model: GgufModel, consumer: Callable[[Any, None], Any]) -> Any:
    return consumer(_StoredModel(model), None)
