"""Decodes NVFP4 from ModelOpt or compressed-tensors: E2M1 values, an E4M3 scale per 16, and a global scale."""

import json
from typing import Any

import numpy as np

from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import fields

OVERALL = ("weight_scale_2", "weight_global_scale")  # the first is a multiplier, the second a divisor


class Nvfp4(Quantized):
    MAY_HAVE = ("weight_scale", *OVERALL)

    def is_claimed(self) -> bool:
        if self.weight.dtype != "U8" or len(self.weight.shape) != 2 or "weight.absmax" in self.parts:
            return False
        scaled = "weight_scale" in self.parts and self.parts["weight_scale"].dtype == "F8_E4M3"
        return scaled or bool(self.parts.keys() & OVERALL) or "nvfp4" in json.dumps(self.config).lower()

    @property
    def scheme(self) -> str:
        return "NVFP4"

    @property
    def overall(self) -> str:
        return OVERALL["weight_packed" in self.parts]

    def measure(self) -> tuple[int, ...] | str:
        for part in ("weight_scale", self.overall):
            if part not in self.parts:
                return f"is an NVFP4 weight without its scale, {{}}.{part}"
        (rows, pairs), scale = self.weight.shape, self.parts["weight_scale"]
        if scale.dtype != "F8_E4M3" or scale.shape != (rows, pairs / 8) or self.parts[self.overall].count != 1:
            return "is not NVFP4 as llama.cpp knows it: {}.weight_scale must hold one E4M3 scale for every 16 values"
        return rows, 2 * pairs

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        return self.shape is not None or self.method not in ("modelopt", "modelopt_mixed", "compressed-tensors")

    def rows(self, read: Read, start: int, stop: int) -> Any:
        sign, exponent, mantissa = np.indices((2, 4, 2), np.float32).reshape(3, 16)
        table = (1 - 2 * sign) * np.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1))
        overall, rows = read(self.parts[self.overall]), slice(start, stop)
        steps = read(self.parts["weight_scale"], rows) * (overall if self.overall == OVERALL[0] else 1 / overall)
        return table[fields(read(self.weight, rows), 4)] * steps.repeat(16, axis=1)


SCHEME = Nvfp4
