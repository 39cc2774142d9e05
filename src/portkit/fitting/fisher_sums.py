"""Sums the Fisher diagonal (the curvatures) over each row and column of each tensor, in the GGUF's layout."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from portkit.gguf_file.model import decode

if TYPE_CHECKING:
    from portkit.wrappers.lossless_model import LosslessModel


@dataclass(frozen=True)
class Weighting:
    """The weights of a tensor's errors: loss = error squared * its row's weight * its column's for that expert."""

    rows: Any
    columns: Any


def of_model(model: "LosslessModel", _: object) -> dict[str, Weighting]:
    """Return each matrix's row and column sums, from a converted model that holds curvatures in place of weights."""
    sums = {}
    for tensor in model.tensors.values():
        if len(tensor.shape) < 2 or 1 in tensor.shape[-2:]:
            continue
        height, width = tensor.shape[-2:]
        rows, columns = list[Any](), np.zeros((int(np.prod(tensor.shape[:-2])), width))
        for kind, data in model.pieces(tensor.name):
            piece = abs(decode(data, replace(tensor, type=kind)))
            experts = (sum(map(len, rows)) + np.arange(len(piece))) // height
            for expert in np.unique(experts):
                columns[expert] += piece[experts == expert].sum(0, dtype="f8")
            rows.append(piece.sum(1, dtype="f8"))
        sums[tensor.name] = Weighting(np.concatenate(rows), columns / np.maximum(columns.sum(1, keepdims=True), 1e-300))
    return sums
