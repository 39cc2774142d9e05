"""Decodes AutoAWQ's 4-bit layouts. GEMM is transposed, with the even columns first in each word; GEMV is plain."""

from typing import Any

import numpy as np

from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import MISFIT, fields

PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of an int32's eight columns is packed


class Awq(Quantized):
    NEEDS = ("qzeros", "scales")

    def is_claimed(self) -> bool:
        return "qweight" in self.parts and self.packing == "awq"

    @property
    def scheme(self) -> str:
        return "AWQ"

    @property
    def layout(self) -> str:
        stated = (self.config.get(key) for key in ("version", "format", "checkpoint_format"))
        return str(next(filter(None, stated), "gemm")).lower()

    @property
    def has_few_levels(self) -> bool:
        return True

    def measure(self) -> tuple[int, ...] | str:
        options = {"version": (self.layout, "gemm", "gemv"), "bits": (self.config.get("bits", 4), 4)}
        for key, (value, *known) in options.items():
            if value not in known:
                return f"is AWQ with {key} = {value}, which portkit doesn't know"
        match self.layout, self.weight.shape, self.parts["qzeros"].shape, self.parts["scales"].shape:
            case _ if {self.weight.dtype, self.parts["qzeros"].dtype} != {"I32"}:
                return f"is AWQ in {self.weight.dtype} words, which portkit doesn't know"
            case "gemm", (columns, words), zeros, (groups, rows) if groups and columns % groups == 0:
                return (rows, columns) if zeros == (groups, words) and rows == 8 * words else MISFIT
            case "gemv", (rows, words), (height, width), scales if (height, scales) == (rows, (rows, 8 * width)):
                return (rows, 8 * words) if 8 * words <= 8 * width * self._group(8 * words) else MISFIT
        return MISFIT

    def _group(self, columns: int) -> int:
        return size if type(size := self.config.get("group_size", 128)) is int and size > 0 else columns

    def rows(self, read: Read, start: int, stop: int) -> Any:
        if self.layout == "gemv":
            levels, zeros = (fields(read(self.parts[part], slice(start, stop)), 4) for part in ("qweight", "qzeros"))
            scales, size = read(self.parts["scales"], slice(start, stop)), self._group(levels.shape[1])
        else:
            levels, zeros = (self._columns(read, part, start, stop) for part in ("qweight", "qzeros"))
            scales, size = read(self.parts["scales"], columns=slice(start, stop)).T, levels.shape[1] // zeros.shape[1]
        zeros, scales = (each.repeat(size, axis=1)[:, : levels.shape[1]] for each in (zeros, scales))
        return (levels.view(np.int8) - zeros.view(np.int8)) * scales

    def _columns(self, read: Read, part: str, start: int, stop: int) -> Any:
        words = read(self.parts[part], columns=slice(start // 8, -(-stop // 8)))
        ordered = fields(words, 4).reshape(len(words), -1, 8)[..., PLACES].reshape(len(words), -1)
        return np.ascontiguousarray(ordered[:, start % 8 :][:, : stop - start].T)


SCHEME = Awq
