"""Array helpers that the quantization schemes share: unpacking bits, and matching scales to blocks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from portkit.checkpoint.model import BITS, TensorInfo
from portkit.checkpoint.quantization_options import module_settings

MISFIT = "has parts whose shapes don't fit together"


def as_bytes(info: TensorInfo) -> TensorInfo:
    return replace(info, dtype="U8", shape=(info.count * BITS[info.dtype] // 8,))


def fields(words: Any, bits: int, padded: bool = False) -> Any:
    """Unpack the unsigned integers along each row, lowest bits first. If `padded`, none spans two int32 words."""
    raw = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        return np.stack([raw >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).reshape(len(raw), -1)
    digits = np.unpackbits(raw, axis=1, bitorder="little")
    if padded:
        digits = digits.reshape(len(raw), -1, 32)[..., : 32 // bits * bits].reshape(len(raw), -1)
    digits = digits[:, : digits.shape[1] // bits * bits].reshape(len(raw), -1, bits)
    return np.packbits(digits, axis=-1, bitorder="little")[..., 0]


def tiling(shape: Sequence[int], scales: Sequence[int], stated: Sequence[Any] = ()) -> list[int] | None:
    """Return the block size per axis, or None if the scales don't fit. `stated` lists the config's (last axes)."""
    if math.prod(scales) == 1:
        scales = ()
    elif len(scales) == 2 * len(shape) and set(scales[1::2]) == {1}:
        scales = scales[::2]
    if len(scales) > len(shape) or 0 in scales:
        return None
    counts, blocks = [*scales, *[1] * (len(shape) - len(scales))], []
    options = [each for each in stated if isinstance(each, list) and all(type(n) is int and n > 0 for n in each)]
    for option in [*options, []]:
        given = [*[0] * len(shape), *option][-len(shape) :]
        blocks = [size or length // count for size, length, count in zip(given, shape, counts, strict=True)]
        if all(size and -(-length // size) == count for size, length, count in zip(blocks, shape, counts, strict=True)):
            return blocks
    return None


def spread(values: Any, shape: Sequence[int], blocks: Sequence[int], start: int, stop: int) -> Any:
    """Expand one value per block into one value per weight, for the rows from `start` to `stop`."""
    grid = values.reshape([-(-length // size) for length, size in zip(shape, blocks, strict=True)])
    places = np.unravel_index(np.arange(start, stop), shape[:-1])
    rows = grid[tuple(place // size for place, size in zip(places, blocks, strict=False))]
    return rows if rows.shape[1] == 1 else rows.repeat(blocks[-1], axis=1)[:, : shape[-1]]


def e2m1(packed: Any) -> Any:
    """Decode rows of 4-bit floats, which are packed two to a byte with the first in the low bits."""
    sign, exponent, mantissa = np.indices((2, 4, 2), np.float32).reshape(3, 16)
    table = (1 - 2 * sign) * np.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
    return table[fields(packed, 4)]


def e8m0(exponents: Any) -> Any:
    """Decode scales that are stored as a biased exponent of two."""
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)


def group_size(config: dict[str, Any], columns: int, groups: int) -> int | None:
    """Return the one group size in the config, for any module, that cuts the columns into this many groups."""
    stated = (each.get("group_size") for each in module_settings(config))
    fitting = {size for size in stated if type(size) is int and size > 0 and -(-columns // size) == groups}
    return columns if groups == 1 else fitting.pop() if len(fitting) == 1 else None
