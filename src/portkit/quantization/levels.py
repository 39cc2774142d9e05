"""Preserves the exact quantization levels of a source with 4 bits or fewer, when writing Q4_0 or Q4_1.

ggml stretches each block over all 16 levels, and so rounds again whenever the source doesn't use both ends. The grid is
found from the values, since upstream may have reordered them. It is exact if the source's scale fits in a float16.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

NEARLY = 1e-3  # of a step


def _is_f16(values: Any) -> Any:
    return values.astype(np.float16) == values


def _candidate_grids(low: Any, high: Any, symmetric: bool, exact: bool) -> Iterator[tuple[Any, Any]]:
    """Yield the candidate grids for each block, as (step, value of level 0)."""
    if symmetric:
        peak = np.where(high > -low, high, low)
        yield from ((step := peak / -count, -8 * step) for count in range(8, 0, -1))
        return
    for count in range(15, 0, -1):
        step = (high - low) / count
        for unused in range(16 - count if exact else 1):
            yield from [(step, low - unused * step), (-step, high + unused * step)][: 1 + exact]


def preserve_source_levels(values: Any, blocks: Any, kind: str) -> None:
    """Re-encode in place each block whose values lie on a grid. `blocks` is ggml's quantization of `values`."""
    values, symmetric = values.reshape(-1, 32), kind == "Q4_0"
    blocks, remaining = blocks.reshape(len(values), -1), np.arange(len(values))
    for exact in (True, False):
        part = values[remaining]
        unmatched = np.ones(len(remaining), bool)
        for step, base in _candidate_grids(part.min(1), part.max(1), symmetric, exact):
            tried = np.flatnonzero(unmatched)
            if not len(tried):
                return
            tried = tried[(step[tried] != 0) & (_is_f16(step[tried]) & _is_f16(base[tried]) if exact else True)]
            unrounded = (part[tried] - base[tried, None]) / step[tried, None]
            levels = unrounded.round().clip(0, 15)
            fits = (abs(unrounded - levels) <= (0 if exact else NEARLY)).all(1)
            done, levels = tried[fits], levels[fits].astype(np.uint8)
            halves = np.stack([step[done], base[done]][: 2 - symmetric], 1).astype("<f2").view(np.uint8)
            blocks[remaining[done]] = np.hstack([halves, levels[:, :16] | levels[:, 16:] << 4])
            unmatched[done] = False
        remaining = remaining[unmatched]
