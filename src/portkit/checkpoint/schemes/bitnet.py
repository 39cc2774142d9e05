"""Decodes transformers' BitNet layers, whose weights are -1, 0 or 1 times one scale.

Offline, four blocks of rows share each byte. Online, the checkpoint holds the trainer's floats, and each forward pass
rounds them.
"""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from portkit.checkpoint.model import EMBEDDINGS, HEADS, Read
from portkit.checkpoint.schemes import FLOATS, Quantized

LINEAR = re.compile(r"\.(self_attn|mlp)\.\w+_proj$|^lm_head$")  # the names that are known to be a torch.nn.Linear
ROWS_AT_ONCE = 256
LEAST_SCALE = 1e-5


class BitNet(Quantized):
    MAY_HAVE = ("weight_scale",)

    def is_claimed(self) -> bool:
        if self.method != "bitnet":
            return False
        if self.weight.dtype not in FLOATS or "weight_scale" in self.parts:
            return True
        is_matrix = len(self.weight.shape) == 2 and not EMBEDDINGS.search(self.name)
        return self.is_online and is_matrix and not self._is_left_out()

    def _is_left_out(self) -> bool:
        """Return whether transformers leaves this module as it is. Without a list, it leaves out only the head."""
        module, patterns = self.name.removesuffix(".weight"), self.config.get("modules_to_not_convert")
        if not isinstance(patterns, list):
            return self.name.endswith(HEADS)
        with suppress(re.error):
            return any(re.match(str(each), module) or module.endswith(str(each)) for each in patterns)
        return False

    @property
    def scheme(self) -> str:
        return "ternary"

    @property
    def divides(self) -> bool:
        return str(self.config.get("linear_class")) != "autobitlinear"

    @property
    def is_online(self) -> bool:
        return not self.divides and self.config.get("quantization_mode") == "online"

    def measure(self) -> tuple[int, ...] | str:
        rows, *rest = self.weight.shape
        if self.is_online:
            if self.weight.dtype not in FLOATS:
                return "is packed, though bitnet's quantization_mode is online"
            is_linear = LINEAR.search(self.name.removesuffix(".weight"))
            return self.weight.shape if is_linear else "may or may not be a layer that bitnet's online mode rounds"
        if "weight_scale" not in self.parts or self.parts["weight_scale"].count != 1:
            return "is a bitnet weight without its one scale, {}.weight_scale"
        if self.weight.dtype in FLOATS and not self.divides:
            return self.weight.shape
        return (4 * rows, *rest) if self.weight.dtype == "U8" else f"is a bitnet weight in {self.weight.dtype}"

    @cached_property
    def _measured(self) -> dict[str, Any]:
        return {}

    def _mean_size(self, read: Read) -> Any:
        """Return the mean absolute weight, which takes a pass over the matrix the first time."""
        if "mean" not in self._measured:
            starts = range(0, self.weight.shape[0], ROWS_AT_ONCE)
            pieces = (read(self.weight, slice(row, row + ROWS_AT_ONCE)) for row in starts)
            total = sum(np.abs(piece).sum(dtype=np.float64) for piece in pieces)
            self._measured["mean"] = np.float32(max(total / self.weight.count, LEAST_SCALE))
        return self._measured["mean"]

    def rows(self, read: Read, start: int, stop: int) -> Any:
        if self.is_online:
            inverse = 1 / self._mean_size(read)
            return (read(self.weight, slice(start, stop)) * inverse).round().clip(-1, 1) / inverse
        if self.weight.dtype in FLOATS:
            levels = read(self.weight, slice(start, stop))
        else:
            height = self.weight.shape[0]
            spans = [(block, max(start - block * height, 0), stop - block * height) for block in range(4)]
            fields = [read(self.weight, slice(a, b)) >> 2 * block & 3 for block, a, b in spans if a < min(b, height)]
            levels = np.concatenate(fields).astype(np.float32) - 1
        scale = read(self.parts["weight_scale"])
        return levels / scale if self.divides else levels * scale


SCHEME = BitNet
