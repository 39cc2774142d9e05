"""Decodes NVFP4 from ModelOpt or compressed-tensors: E2M1 values, an E4M3 scale per 16, and a global scale."""

import json
from typing import Any

from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import e2m1

OVERALL = ("weight_scale_2", "weight_global_scale")  # the first is a multiplier, the second a divisor


class Nvfp4(Quantized):
    MAY_HAVE = ("weight_scale", *OVERALL)

    def is_claimed(self) -> bool:
        if self.weight.dtype != "U8" or len(self.weight.shape) != 2 or "weight.absmax" in self.parts:
            return False
        scale_type = self.parts["weight_scale"].dtype if "weight_scale" in self.parts else None
        is_named = "nvfp4" in json.dumps(self.config).lower() and scale_type != "U8"  # that is MXFP4's
        return scale_type == "F8_E4M3" or bool(self.parts.keys() & OVERALL) or is_named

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
        overall, rows = read(self.parts[self.overall]), slice(start, stop)
        steps = read(self.parts["weight_scale"], rows) * (overall if self.overall == OVERALL[0] else 1 / overall)
        return e2m1(read(self.weight, rows)) * steps.repeat(16, axis=1)


SCHEME = Nvfp4
