"""Decodes bitsandbytes' NF4 and FP4: a table of 16 values, and a scale for each block of the flattened weight."""

import json
import math
from functools import cached_property
from typing import Any

import numpy as np

from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import MISFIT, as_bytes

STATE = "weight.quant_state.bitsandbytes__"
NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
KEYS = {"quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"}
DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class FourBit(Quantized):
    NEEDS = ("weight.absmax", "weight.quant_map")
    MAY_HAVE = (*NESTED, f"{STATE}nf4", f"{STATE}fp4")

    def is_claimed(self) -> bool:
        return any(part.startswith((STATE, *self.NEEDS)) for part in self.parts)

    @cached_property
    def state(self) -> dict[str, Any]:
        try:
            return dict(json.loads(next(info.note for part, info in self.parts.items() if part.startswith(STATE))))
        except (StopIteration, TypeError, ValueError):
            return {}

    @property
    def scheme(self) -> str:
        return str(self.state.get("quant_type", "4-bit")).upper()

    @property
    def dtype(self) -> str:
        return DTYPES[self.state["dtype"]]

    def measure(self) -> tuple[int, ...] | str:
        if unknown := self.state.keys() - KEYS:
            return f"has the option {min(unknown)} in its quant_state, which portkit doesn't know"
        try:
            shape, block, _ = tuple(map(int, self.state["shape"])), self.state["blocksize"], self.dtype
            counts = {"weight.absmax": (scales := -(-math.prod(shape) // block)), "weight.quant_map": 16}
            if self.parts["weight.absmax"].dtype == "U8":
                float(self.state["nested_offset"])
                counts |= dict(zip(NESTED, (-(-scales // self.state["nested_blocksize"]), 256), strict=True))
            fits = all(self.parts[part].count == count for part, count in counts.items())
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return "has no complete {}.weight.quant_state, or lacks a part that it calls for"
        return shape if fits and 0 <= 2 * as_bytes(self.weight).count - math.prod(shape) < 8 else MISFIT

    def rows(self, read: Read, start: int, stop: int) -> Any:
        width, block = self.state["shape"][-1], self.state["blocksize"]
        first, last = start * width // block, -(-stop * width // block)
        scales = read(self.parts["weight.absmax"], slice(first, last))
        if scales.dtype == np.uint8:
            outer, codes = (read(self.parts[part])[:, 0] for part in NESTED)
            scales = codes[scales] * outer[np.arange(first, last) // self.state["nested_blocksize"], None]
            scales += np.float32(self.state["nested_offset"])
        table = read(self.parts["weight.quant_map"])[:, 0]
        pairs = np.stack([table.repeat(16), np.tile(table, 16)], -1)  # a byte's high nibble comes first
        packed = read(as_bytes(self.weight), slice(first * block // 2, last * block // 2))[:, 0]
        values = pairs.take(packed, axis=0).reshape(-1)[: len(scales) * block]
        values *= scales.repeat(block)[: len(values)]
        return values[start * width - first * block : stop * width - first * block].reshape(-1, width)


SCHEME = FourBit
