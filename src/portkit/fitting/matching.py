"""Finds where the converter puts each matrix of the reference model, by hashes of its rows. For workers only.

The converter renames, splits, joins, stacks and reorders matrices, differently for each family. Matching by value
follows all of that without a table. A matrix whose values the converter changes is not found.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from portkit.checkpoint.model import TensorInfo
from portkit.checkpoint.validation.weight_values import explain_value
from portkit.errors import InputError
from portkit.fitting.layout import HEADS, Layout, is_matrix, layer_of
from portkit.gguf_file.model import decode
from portkit.quantization.quantizers import FLOATS
from portkit.reference.layers import Pieces
from portkit.system.worker import server

if TYPE_CHECKING:
    from portkit.wrappers.lossless_model import LosslessModel

LONGEST = 2**17  # with sums of at most this many terms, the hashes are exact in float64


@dataclass(frozen=True)
class Placement:
    """Says which rows of one of the GGUF's matrices are rows of a reference matrix."""

    tensor: str
    matrix: int  # its place in a stack of experts or heads
    rows: Any  # in the GGUF's matrix, ascending
    sources: Any  # the reference's row for each of those
    columns: Any  # the reference's column for each of the GGUF's, or a slice of all
    is_first: bool  # of the placements that make up the matrix

    def batches(self, size: int) -> Iterator["Placement"]:
        for rows, sources in zip(self.rows.split(size), self.sources.split(size), strict=True):
            yield replace(self, rows=rows, sources=sources)


@cache
def _multipliers() -> Any:
    return torch.randint(2**20, (LONGEST, 2), generator=torch.Generator().manual_seed(0)).double()


def hash_matrix(pieces: Pieces, with_columns: bool) -> tuple[Any, Any]:
    """Return a 64-bit hash of each row and, if wanted, of each column. A row of zeros has the hash 0."""
    rows, columns = [], torch.zeros(1, 2, dtype=torch.float64)
    for place, piece in pieces:
        # Only the upper halves count: a merged or decoded value may differ in its last bit between two readings.
        values = (piece[:, :LONGEST].float() + 0).contiguous().view(torch.int16)[:, 1::2].double()
        rows.append(values @ _multipliers()[: values.shape[1]])
        if with_columns and place.start + len(values) <= LONGEST:
            columns = columns + values.T @ _multipliers()[place.start :][: len(values)]
    row_hashes, column_hashes = (each[:, 0].long() * 2**29 + each[:, 1].long() for each in (torch.cat(rows), columns))
    return row_hashes, column_hashes


def float_pieces(model: "LosslessModel", name: str) -> Iterator[tuple[slice, Any]]:
    """Yield a tensor's rows in float32, a few at a time, each piece with its place."""
    tensor, start = model.tensors[name], 0
    for kind, data in model.pieces(name):
        if kind in FLOATS:
            piece = torch.from_numpy(data).view(FLOATS[kind]).float().view(-1, tensor.shape[-1])
        else:
            piece = torch.from_numpy(decode(data, replace(tensor, type=kind)))
        yield slice(start, start := start + len(piece)), piece


def record_hashes(folder: Path, source: dict[str, TensorInfo], model: "LosslessModel", _: object) -> list[bytes]:
    """Save the hashes of each matrix that the converter has planned, and return the headers of its shards."""

    def finite_pieces(name: str) -> Pieces:
        for place, piece in float_pieces(model, name):
            if not math.isfinite(piece.abs().max()):
                raise InputError(explain_value(source, name, "F32"))
            yield place, piece

    matrices = list(filter(is_matrix, model.tensors.values()))
    server.send("planned", sum(each.nbytes for each in matrices))
    for tensor in matrices:
        rows, columns = hash_matrix(finite_pieces(tensor.name), len(tensor.shape) == 2)
        np.savez(folder / f"{tensor.name}.npz", rows=rows.view(-1, tensor.shape[-2]), columns=columns)
        server.send("wrote", tensor.nbytes)
    return model.headers


@lru_cache(maxsize=64)
def _recorded(folder: Path, name: str) -> tuple[Any, Any]:
    with np.load(folder / f"{name}.npz") as hashes:
        return torch.from_numpy(hashes["rows"]), torch.from_numpy(hashes["columns"])


def _places(wanted: Any, hashes: Any) -> Any:
    """Return the index in `hashes` of each wanted hash, or -1."""
    ordered, order = hashes.sort(stable=True)
    places = torch.searchsorted(ordered, wanted).clamp_(max=len(ordered) - 1)
    return torch.where(ordered[places] == wanted, order[places], -1)


def find_rows(layout: Layout, names: list[str], hashes: Any, expert: int | None = None) -> Iterator[Placement]:
    """Yield the places, in these tensors, of the rows that have these hashes."""
    for name in names:
        stack, first = _recorded(layout.hashes, name)[0], 0
        if expert is not None and "exps" in name:  # experts that were copied from one MLP can have the same rows
            stack, first = stack[expert : expert + 1], expert
        sources = torch.where(stack == 0, -1, _places(stack, hashes))
        for matrix in (sources >= 0).any(1).nonzero()[:, 0].tolist():
            rows = (sources[matrix] >= 0).nonzero()[:, 0]
            is_first = not stack[matrix, : rows[0]].any()
            yield Placement(name, first + matrix, rows, sources[matrix, rows], slice(None), is_first)


def find_matrix(layout: Layout, pieces: Pieces, shape: tuple[int, int], position: tuple[int, ...]) -> list[Placement]:
    """Return the places of a matrix that multiplies its inputs. `position` has the numbers of its layer and expert."""
    layer, expert = (*position, None, None)[:2]
    names = [each.name for each in layout.by_layer.get(layer, ()) if each.shape[-1] == shape[1]]
    names = [name for name in names if name != HEADS[1] or HEADS[0] not in layout.tensors]
    rows, columns = hash_matrix(pieces, expert is None and layer is not None)
    if placements := list(find_rows(layout, names, rows, expert)):
        return placements
    for name in (name for name in names if layout.tensors[name].shape == shape and layer_of(name) is not None):
        order = _places(_recorded(layout.hashes, name)[1], columns)
        if len(columns) > 1 and order.min() >= 0 and len(order.unique()) == len(order):
            return [Placement(name, 0, torch.arange(shape[0]), torch.arange(shape[0]), order, True)]
    return []
