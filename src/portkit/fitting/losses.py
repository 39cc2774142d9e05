"""Estimates the error of each tensor in each type, by quantizing a sample of its rows. For workers only."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from portkit.fitting.inputs import Encoding
from portkit.fitting.matching import float_pieces
from portkit.gguf_file.types import ACTIVATION_BLOCKS, activation_block, tensor_type
from portkit.quantization.parallel import in_order
from portkit.quantization.quantizers import quantizer, to_float32
from portkit.system.resuming import load_arrays
from portkit.system.worker import server

if TYPE_CHECKING:
    from portkit.wrappers.lossless_model import LosslessModel

SAMPLE, SLOW_SAMPLE = 2**18, 2**14  # values sampled per tensor; fewer for types that are slow to quantize
# By type: the relative error of the outputs, and the KL from rounding the weights (if known) and the inputs.
Errors = dict[str, tuple[float, float | None, float]]


@dataclass(frozen=True)
class _Sample:
    name: str
    values: Any  # a row may be drawn more than once
    matrices: Any  # each row's place in the stack
    counts: Any  # how many of the tensor's rows each one stands for
    sensitivities: Any  # each row's Fisher information
    columns: Any  # each matrix's Fisher information by column, as shares, or None
    activations: Any  # the KL from rounding its inputs, for each of ACTIVATION_BLOCKS


def measure(
    types: Mapping[str, list[str]], fisher: Path | None, encoding: Encoding, model: "LosslessModel", _: object
) -> dict[str, Errors]:
    """Return the errors of each tensor in each of its `types`. `encoding` gives the imatrix."""
    sums, results = load_arrays(fisher) if fisher else {}, {}
    server.send("planned", sum(model.tensors[name].nbytes for name in types))
    jobs = (partial(_errors, _draw(model, name, sums), kinds, encoding) for name, kinds in types.items())
    for name, errors in zip(types, in_order(jobs), strict=True):
        results[name] = errors
        server.send("wrote", model.tensors[name].nbytes)
    return results


def _draw(model: "LosslessModel", name: str, sums: Mapping[str, Any]) -> _Sample:
    """Sample a tensor's rows at even steps of their odds. Rows that are large and sensitive have better odds."""
    *stack, height, width = model.tensors[name].shape
    total, columns = math.prod(stack) * height, sums.get(f"{name}.columns")
    sensitivities = np.ones(total) if columns is None else sums[f"{name}.rows"].ravel().astype("f8")
    relative, reached, drawn = sensitivities / max(sensitivities.mean(), 1e-300), 0.5, []
    for place, piece in float_pieces(model, name):
        energy = piece.norm(dim=1).double().square().numpy()
        odds = (relative[place] * energy / max(energy.mean(), 1e-300) + 1) / 2 * max(8, SAMPLE // width) / total
        ends = reached + odds.cumsum()
        rows = np.repeat(np.arange(len(odds)), np.diff(np.floor([reached, *ends])).astype(int))
        drawn.append((piece.numpy()[rows], place.start + rows, 1 / odds[rows]))
        reached = ends[-1]
    values, rows, counts = map(np.concatenate, zip(*drawn, strict=True))
    shares = None if columns is None else columns / np.maximum(columns.sum(1, keepdims=True, dtype="f8"), 1e-300)
    activations = sums.get(f"{name}.activations", np.zeros(len(ACTIVATION_BLOCKS)))
    return _Sample(name, values, rows // height, counts, sensitivities[rows], shares, activations)


def _errors(sample: _Sample, kinds: list[str], encoding: Encoding) -> Errors:
    width, errors = sample.values.shape[1], Errors()
    for kind in kinds:
        step = max(1, len(sample.values) // max(8, SLOW_SAMPLE // width)) if tensor_type(kind).slow else 1
        drawn, totals = np.arange(step // 2, len(sample.values), step), np.zeros(3)
        for matrix in np.unique(sample.matrices[drawn]):
            rows = drawn[sample.matrices[drawn] == matrix]
            values, importance = sample.values[rows], encoding.importance(sample.name, int(matrix), width)
            blocks = quantizer(encoding.library, "F32", kind)(values.view(np.uint8), importance)
            squares = np.square(to_float32(encoding.library, kind, blocks) - values, dtype="f8")
            inputs = np.ones(width) if importance is None else importance.astype("f8")
            kl = squares @ (inputs if sample.columns is None else sample.columns[matrix]) * sample.sensitivities[rows]
            totals += np.stack([squares @ inputs, np.square(values) @ inputs, kl]) @ sample.counts[rows] * step
        by_inputs = sample.activations[ACTIVATION_BLOCKS.index(activation_block(kind))] * (tensor_type(kind).block > 1)
        errors[kind] = (totals[0] / max(totals[1], 1e-300), None if sample.columns is None else totals[2], by_inputs)
    return errors
