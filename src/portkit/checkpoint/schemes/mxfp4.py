"""Decodes MXFP4: E2M1 values, two to a byte, with a power of two as the scale of every 32.

gpt-oss stores its stacked experts transposed, as `_blocks` and `_scales`. Other writers store a matrix and its scales.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from portkit.checkpoint.model import Read, TensorInfo
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import e2m1, e8m0
from portkit.checkpoint.schemes.nvfp4 import OVERALL
from portkit.upstream import quirks

BLOCK = 32
SCALES = ("weight_scales", "weight_scale", "scale")
TESTED_METHODS = ("mxfp4", "compressed-tensors", "modelopt", "modelopt_mixed", "auto-round", "fp8")


class Mxfp4(Quantized):
    MAY_HAVE = SCALES

    def is_claimed(self) -> bool:
        has_powers = self.scale is not None and self.scale.dtype in ("U8", "F8_E8M0")
        has_powers = has_powers and not self.parts.keys() & OVERALL
        return self.is_stack or (self.weight.dtype in ("U8", "I8") and has_powers and self.method in TESTED_METHODS)

    @property
    def scheme(self) -> str:
        return "MXFP4"

    @property
    def dtype(self) -> str:
        return "BF16"  # which holds every value exactly

    @property
    def is_stack(self) -> bool:
        return "weight_blocks" in self.parts

    @property
    def scale(self) -> TensorInfo | None:
        return next((self.parts[part] for part in SCALES if part in self.parts), None)

    def measure(self) -> tuple[int, ...] | str:
        if not self.scale:
            return "is an MXFP4 weight without its scales, {}_scales"
        *outer, blocks = self.scale.shape or (0,)
        stored = (*outer, blocks, BLOCK // 2) if self.is_stack else (*outer, blocks * BLOCK // 2)
        if self.weight.shape != stored or (self.is_stack and len(outer) != 2):
            return f"is not MXFP4, which has one scale for every {BLOCK} values"
        return (outer[0], blocks * BLOCK, outer[1]) if self.is_stack else (*outer, blocks * BLOCK)

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        """Return whether the family's converter copies the blocks into the GGUF as they are."""
        methods = [method for start, method in quirks.KEEPS_MXFP4.items() if self.architecture.startswith(start)]
        return self.method in methods and self.shape is not None

    def rows(self, read: Read, start: int, stop: int) -> Any:
        if not self.is_stack:
            return self._decode(read, slice(start, stop), slice(None))
        assert self.shape
        (_, inputs, outputs), pieces = self.shape, []
        for expert in range(start // inputs, -(-stop // inputs)):
            first, last = max(start - expert * inputs, 0), min(stop - expert * inputs, inputs)
            blocks = slice(first // BLOCK, -(-last // BLOCK))
            values = self._decode(read, slice(expert * outputs, (expert + 1) * outputs), blocks)
            pieces.append(values.T[first % BLOCK :][: last - first])
        return np.concatenate(pieces)

    def _decode(self, read: Read, rows: slice, blocks: slice) -> Any:
        assert self.scale
        matrix = replace(self.weight, shape=(*self.scale.shape[:-1], self.scale.shape[-1] * BLOCK // 2))
        columns = slice(*(end and end * BLOCK // 2 for end in (blocks.start, blocks.stop)))
        return e2m1(read(matrix, rows, columns)) * e8m0(read(self.scale, rows, blocks)).repeat(BLOCK, axis=1)


SCHEME = Mxfp4
