"""Multiplies by a weight of the reference model, exactly or as a GGUF would round it. For workers only."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from portkit.fitting.inputs import Encoding
from portkit.fitting.layout import HEADS, Layout
from portkit.fitting.matching import Placement, find_matrix
from portkit.gguf_file.types import activation_block
from portkit.quantization.parallel import in_order
from portkit.quantization.quantizers import quantizer, to_float32
from portkit.quantization.stored_blocks import StoredBlocks
from portkit.reference.layers import multiply_by_pieces, stored_order
from portkit.reference.lazy_weights import PIECE, Recipe

HELD = 2**26  # values. A larger matrix, such as the head, is read again for each product.
BATCH = 2**24  # values that are rounded at a time


@dataclass(frozen=True)
class Rounded:
    """Some rows of a weight, as blocks of a quantized type."""

    placement: Placement
    kind: str
    blocks: Any
    library: Path  # libggml-base, which decodes them


def encode(placement: Placement, rows: Any, encoding: Encoding) -> Rounded:
    """Round a placement's rows as llama-quantize would."""
    kind, width = encoding.types[placement.tensor], rows.shape[1]
    quantize = quantizer(encoding.library, "F32", kind)
    importance = encoding.importance(placement.tensor, placement.matrix, width)
    pieces = (each.numpy().view(np.uint8) for each in rows.contiguous().split(max(1, PIECE // 4 // width)))
    blocks = np.concatenate(list(in_order(partial(quantize, each, importance) for each in pieces)))
    return Rounded(placement, kind, blocks, encoding.library)


def round_activations(values: Any, block: int) -> Any:
    """Return the values rounded to 8 bits, with a scale for each block, unless such blocks don't fit their rows."""
    if values.shape[1] % block:
        return values
    blocks = values.reshape(-1, block)
    steps = blocks.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    return (blocks / steps).round_().mul_(steps).view(values.shape)


def decode(part: Rounded, rows: slice = slice(None)) -> Any:
    return torch.from_numpy(to_float32(part.library, part.kind, part.blocks[rows]))


class Weight:
    """A matrix with a row for each output, and its places in the GGUF."""

    def __init__(self, operand: Recipe, layout: Layout, layer: int | None = None) -> None:
        """`operand` is the right side of `inputs @ operand`. `layer` overrides the number in its name."""
        self.stored, transposed = stored_order(operand)
        self.width, self.height = operand.meta.shape
        self.values = None if transposed else self.stored.whole().T.float()
        if transposed and self.height * self.width <= HELD:
            self.values = torch.empty(self.height, self.width)
            for place, piece in self.stored.pieces():
                self.values[place] = piece
        self.position = operand.position if layer is None else (layer, *operand.position[1:])
        self.placements = find_matrix(layout, self.pieces(), (self.height, self.width), self.position)

    @property
    def is_head(self) -> bool:
        return any(each.tensor in HEADS for each in self.placements)

    def pieces(self, size: int = PIECE) -> Iterator[tuple[slice, Any]]:
        if self.values is None:
            return self.stored.pieces()
        step = max(1, size // self.width)
        return ((slice(start, start + step), self.values[start:][:step]) for start in range(0, self.height, step))

    def batches(self, encoding: Encoding) -> Iterator[Placement]:
        """Yield the placements that the encoding quantizes, in batches of rows that are small enough to hold."""
        for placement in self.placements:
            yield from placement.batches(max(1, BATCH // self.width)) if placement.tensor in encoding.types else ()

    def rows(self, placement: Placement) -> Any:
        """Return a placement's rows as the GGUF has them."""
        if self.values is not None:
            return self.values[placement.sources][:, placement.columns]
        first, last = map(int, placement.sources.aminmax())
        return self.stored.rows(first, last + 1).float()[placement.sources - first][:, placement.columns]

    def stored_part(self, batch: Placement, encoding: Encoding) -> Rounded | None:
        """Return a batch as GPTQ has rounded it, if it has."""
        blocks = encoding.stored and StoredBlocks(encoding.stored / batch.tensor).load(batch.matrix, batch.rows)
        return None if blocks is None else Rounded(batch, encoding.types[batch.tensor], blocks, encoding.library)

    def multiply(self, inputs: Any) -> Any:
        return multiply_by_pieces(inputs, partial(self.pieces, HELD), self.height)

    def multiply_rounded(self, inputs: Any, parts: Sequence[Rounded], rounds_inputs: bool = False) -> Any:
        """Multiply with these parts in place of the matrix's own rows. `rounds_inputs` does so as ggml does."""
        is_rounded = torch.zeros(self.height, dtype=torch.bool)
        for part in parts:
            is_rounded[part.placement.sources] = True
        result = inputs.new_empty(len(inputs), self.height) if is_rounded.all() else self.multiply(inputs)
        for part in parts:
            pieces, sources = partial(_decoded, part, max(1, PIECE // self.width)), part.placement.sources
            given = inputs[:, part.placement.columns]
            given = round_activations(given, activation_block(part.kind)) if rounds_inputs else given
            product = multiply_by_pieces(given, pieces, len(sources))
            if torch.equal(sources, torch.arange(self.height)):
                return product
            result.index_copy_(1, sources, product)
        return result


def _decoded(part: Rounded, step: int) -> Iterator[tuple[slice, Any]]:
    places = [slice(start, start + step) for start in range(0, len(part.blocks), step)]
    return ((place, decode(part, place)) for place in places)
