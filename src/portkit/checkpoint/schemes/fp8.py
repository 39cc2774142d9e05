"""Decodes FP8 with a scale per tensor, row, block or expert, under any of the names that quantizers give it."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from portkit.checkpoint.compressed import only_group, weight_groups
from portkit.checkpoint.model import Read, TensorInfo
from portkit.checkpoint.schemes import Quantized
from portkit.checkpoint.schemes._arrays import e8m0, spread, tiling

SCALES = ("weight_scale", "weight_scale_inv", "qscale_weight", "scale")  # multipliers, even "_inv"
MX_BLOCK = 32


class Fp8(Quantized):
    MAY_HAVE = SCALES

    def is_claimed(self) -> bool:
        return self.weight.dtype in ("F8_E4M3", "F8_E5M2")

    @property
    def scheme(self) -> str:
        return "FP8"

    @property
    def scale(self) -> TensorInfo | None:
        return next((self.parts[part] for part in SCALES if part in self.parts), None)

    @cached_property
    def blocks(self) -> list[int] | None:
        stated = [self.config.get("weight_block_size"), *(g.get("block_structure") for g in weight_groups(self.config))]
        stated += [[MX_BLOCK]] if self.scale and self.scale.dtype in ("U8", "F8_E8M0") else []
        return tiling(self.weight.shape, self.scale.shape if self.scale else (), stated)

    @property
    def semantics(self) -> str | None:
        """GPTQModel's key. With "inverse", its only value, the scale divides."""
        return self.config.get("weight_scale_semantics")

    def measure(self) -> tuple[int, ...] | str:
        if not self.scale and self.config:
            return "is an FP8 weight without its scale, {}.weight_scale"
        if self.semantics not in (None, "inverse"):
            return f"is FP8 with weight_scale_semantics = {self.semantics}, which portkit doesn't know"
        return self.weight.shape if self.blocks else "has scales that don't tile it in the config's blocks"

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        if not self.scale:
            return not self.config
        if self.semantics:
            return False
        if self.method == "compressed-tensors":
            if "nvfp4" in json.dumps(self.config):
                return True
            group, floats = only_group(self.config) or {}, self.config.get("format") == "float-quantized"
            plain = self.config.get("format") == "naive-quantized" and "input_scale" not in self.parts
            strategies = ("channel", "block", "tensor") if floats else ("channel", "block") if plain else ()
            return group.get("strategy") in strategies and len(self.weight.shape) == 2 and not self.strange
        if self.method in ("fp8", "mxfp8") and self.parts.keys() & {"weight_scale", "input_scale"}:
            return keeps_fp8 and self.scale.count == 1 and self.weight.dtype == "F8_E4M3"
        # Upstream broadcasts the scales, unless the config or their own shape gives it a block size.
        has_blocks = len(self.scale.shape) == len(self.weight.shape) and self.scale.shape[-1] > 1
        if str(self.method).startswith("modelopt"):
            return not (has_blocks and "weight_scale" in self.parts)
        return not has_blocks or "scale" in self.parts or self.method is None or "weight_block_size" in self.config

    def rows(self, read: Read, start: int, stop: int) -> Any:
        assert self.blocks
        scales = read(self.scale) if self.scale else np.ones(1, np.float32)
        scales = spread(
            e8m0(scales) if scales.dtype == np.uint8 else scales, self.weight.shape, self.blocks, start, stop
        )
        levels = read(self.weight, slice(start, stop))
        return levels / scales if self.semantics else levels * scales


SCHEME = Fp8
