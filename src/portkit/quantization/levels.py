"""Gives Q4_0 and Q4_1 the very levels of a source that already has 4 bits or fewer.

ggml stretches each block over all 16 levels, and so rounds again whenever the source doesn't use both ends. The grid is
found from the values, since upstream may have reordered them. It is exact if a half holds the source's scale.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

NEARLY = 1e-3  # of a step


def _is_half(values: Any) -> Any:
    return values.astype(np.float16) == values


def _grids(low: Any, high: Any, symmetric: bool, exact: bool) -> Iterator[tuple[Any, Any]]:
    """Each step and value of level 0 that might be a block's."""
    if symmetric:
        peak = np.where(high > -low, high, low)
        yield from ((step := peak / -count, -8 * step) for count in range(8, 0, -1))
        return
    for count in range(15, 0, -1):
        step = (high - low) / count
        for unused in range(16 - count if exact else 1):
            yield from [(step, low - unused * step), (-step, high + unused * step)][: 1 + exact]


def keep(values: Any, blocks: Any, kind: str) -> None:
    """`blocks` are what ggml made of `values`. Those whose values lie on a grid are replaced."""
    values, symmetric = values.reshape(-1, 32), kind == "Q4_0"
    blocks, left = blocks.reshape(len(values), -1), np.arange(len(values))
    for exact in (True, False):
        part = values[left]
        open_ = np.ones(len(left), bool)
        for step, base in _grids(part.min(1), part.max(1), symmetric, exact):
            tried = np.flatnonzero(open_)
            if not len(tried):
                return
            tried = tried[(step[tried] != 0) & (_is_half(step[tried]) & _is_half(base[tried]) if exact else True)]
            found = (part[tried] - base[tried, None]) / step[tried, None]
            levels = found.round().clip(0, 15)
            fits = (abs(found - levels) <= (0 if exact else NEARLY)).all(1)
            done, levels = tried[fits], levels[fits].astype(np.uint8)
            halves = np.stack([step[done], base[done]][: 2 - symmetric], 1).astype("<f2").view(np.uint8)
            blocks[left[done]] = np.hstack([halves, levels[:, :16] | levels[:, 16:] << 4])
            open_[done] = False
        left = left[open_]
