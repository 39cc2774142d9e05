"""Sums the Fisher diagonal (the curvatures) over each row and column of each tensor, in the GGUF's layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from portkit.gguf_file.header import parse_header
from portkit.gguf_file.model import decode, piece_sizes
from portkit.gguf_file.scan import Stream


@dataclass(frozen=True)
class Weighting:
    """The weights of a tensor's errors: loss = error squared * its row's weight * its column's for that expert."""

    rows: Any
    columns: Any


def of_stream(chunks: Iterator[memoryview]) -> dict[str, Weighting]:
    """Return each matrix's row and column sums, from a streamed GGUF that holds curvatures in place of weights."""
    stream, sums = Stream(chunks), {}
    for tensor in sorted(parse_header(stream.read, "The curvatures").tensors, key=lambda tensor: tensor.offset):
        stream.read(tensor.offset - stream.position)
        if len(tensor.shape) < 2 or 1 in tensor.shape[-2:]:
            continue
        height, width = tensor.shape[-2:]
        rows, columns = list[Any](), np.zeros((int(np.prod(tensor.shape[:-2])), width))
        for count in piece_sizes(tensor):
            piece = abs(decode(stream.read(count), tensor))
            experts = (sum(map(len, rows)) + np.arange(len(piece))) // height
            for expert in np.unique(experts):
                columns[expert] += piece[experts == expert].sum(0, dtype="f8")
            rows.append(piece.sum(1, dtype="f8"))
        sums[tensor.name] = Weighting(np.concatenate(rows), columns / np.maximum(columns.sum(1, keepdims=True), 1e-300))
    return sums
