"""Decodes bitsandbytes' LLM.int8(), in which each row is scaled by its largest absolute value."""

from typing import Any

import numpy as np

from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import MISFIT


class EightBit(Quantized):
    NEEDS = ("SCB",)
    MAY_HAVE = ("weight_format",)

    def is_claimed(self) -> bool:
        return self.weight.dtype == "I8" and ("SCB" in self.parts or self.method == "bitsandbytes")

    @property
    def scheme(self) -> str:
        return "int8"

    def measure(self) -> tuple[int, ...] | str:
        if "weight_format" in self.parts and any(self.parts["weight_format"].note):
            return "has a weight_format that is tiled for one sort of GPU"
        return self.weight.shape if self.parts["SCB"].shape == self.weight.shape[:-1] else MISFIT

    def rows(self, read: Read, start: int, stop: int) -> Any:
        rows = slice(start, stop)
        return read(self.weight, rows) * read(self.parts["SCB"], rows) * np.float32(1 / 127)


SCHEME = EightBit
