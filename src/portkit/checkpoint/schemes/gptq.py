"""Decodes GPTQ: transposed, with its levels packed down the columns and its zero points along the rows."""

from typing import Any

import numpy as np

from portkit.checkpoint.model import BITS, Read
from portkit.checkpoint.quantization_options import module_settings
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import MISFIT, fields, group_size


class Gptq(Quantized):
    NEEDS = ("qzeros", "scales")
    MAY_HAVE = ("g_idx",)

    def is_claimed(self) -> bool:
        return "qweight" in self.parts and self.packing in ("gptq", "gptq_v2")

    @property
    def scheme(self) -> str:
        return "GPTQ"

    @property
    def layout(self) -> str:
        return str(self.config.get("checkpoint_format") or self.config.get("format") or self.packing)

    @property
    def bits(self) -> int:
        """The bit width, inferred from the shapes, since the option `dynamic` lets it differ between modules."""
        zeros = self.parts["qzeros"]
        return zeros.count * BITS[zeros.dtype] // max(1, self.parts["scales"].count)

    @property
    def has_few_levels(self) -> bool:
        return self.bits <= 4

    def measure(self) -> tuple[int, ...] | str:
        if self.layout not in ("gptq", "gptq_v2"):
            return f"is GPTQ with checkpoint_format = {self.layout}, which portkit doesn't know"
        if self.bits not in (2, 4, 8):  # the quantizers disagree on how the others are packed
            return f"is GPTQ with bits = {self.bits}, and portkit knows 2, 4 and 8"
        match self.weight.shape, self.parts["scales"].shape:
            case (words, rows), (groups, outputs) if rows == outputs:
                columns, order = words * BITS[self.weight.dtype] // self.bits, self.parts.get("g_idx")
                if not order and groups > 1 and self._is_reordered():
                    return "has its columns grouped out of order (desc_act), and lacks that order, {}.g_idx"
                fits = order.count == columns if order else group_size(self.config, columns, groups)
                return (rows, columns) if fits else MISFIT
        return MISFIT

    def _is_reordered(self) -> bool:
        return any(each.get("desc_act") and not each.get("static_groups") for each in module_settings(self.config))

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        as_stated = self.shape is not None and self.bits == self.config.get("bits")
        return as_stated and "g_idx" in self.parts and self.layout == self.config.get("checkpoint_format", "gptq")

    def rows(self, read: Read, start: int, stop: int) -> Any:
        levels, words = fields(read(self.weight, columns=slice(start, stop)).T, self.bits), read(self.parts["qzeros"])
        if self.layout == "gptq":  # v1 subtracts 1 from every field of a word. Add it back, with the same wraparound.
            words = words + words.dtype.type((2 ** (8 * words.itemsize) - 1) // (2**self.bits - 1))
        columns, size = np.arange(levels.shape[1]), group_size(self.config, levels.shape[1], len(words))
        groups = read(self.parts["g_idx"])[:, 0] if "g_idx" in self.parts else columns // (size or 1)
        zeros, scales = fields(words, self.bits)[:, start:stop], read(self.parts["scales"], columns=slice(start, stop))
        return (levels.astype(np.int16) - zeros.T[:, groups]) * scales.T[:, groups]


SCHEME = Gptq
