"""Decodes compressed-tensors' integers, plain or packed into int32, scaled per tensor, row, group or block."""

import re
import struct
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from portkit.checkpoint.compressed import only_group, weight_groups
from portkit.checkpoint.model import Read
from portkit.checkpoint.schemes import OWN, Quantized
from portkit.checkpoint.schemes._arrays import MISFIT, fields, spread, tiling


def _matches_target(target: object, module: str) -> bool:
    with suppress(re.error):
        return target == module or bool(str(target).startswith("re:") and re.match(str(target)[3:], module))
    return False


class CompressedInt(Quantized):
    NEEDS = ("weight_scale",)
    MAY_HAVE = ("weight_shape", "weight_zero_point", "weight_g_idx")

    def is_claimed(self) -> bool:
        return self.method == "compressed-tensors" and self.weight.dtype == ("I32" if self.is_packed else "I8")

    @property
    def is_packed(self) -> bool:
        return "weight_packed" in self.parts

    @property
    def scheme(self) -> str:
        return f"int{self.group['num_bits']}" if self.group else "integers"

    @cached_property
    def sides(self) -> tuple[int, ...]:
        if not self.is_packed:
            return self.weight.shape
        shape_tensor = self.parts.get("weight_shape")
        if not shape_tensor or shape_tensor.dtype not in ("I64", "I32") or not shape_tensor.note:
            return ()
        return struct.unpack(f"<{shape_tensor.count}{'q' if shape_tensor.dtype == 'I64' else 'i'}", shape_tensor.note)

    @cached_property
    def group(self) -> dict[str, Any] | None:
        """The config group for this module. One that targets it by name wins over one that targets its class."""
        module = self.name.removesuffix(".weight")
        groups = sorted(
            weight_groups(self.config), key=lambda each: not any(_matches_target(t, module) for t in each["targets"])
        )
        return next((each for each in groups if each["type"] == "int" and self._fits_bits(each["num_bits"])), None)

    def _fits_bits(self, bits: Any) -> bool:
        if type(bits) is not int or not 1 <= bits <= 8 or not self.sides:
            return False
        return not self.is_packed or self.weight.shape[-1] in (self._row_words(bits), -(-self.sides[-1] * bits // 32))

    def _row_words(self, bits: int) -> int:
        """Return the int32 words per row as older versions pack it, with no value spanning two words."""
        return -(-self.sides[-1] // (32 // bits))

    @cached_property
    def blocks(self) -> list[int] | None:
        stated = [self.group.get("block_structure"), [self.group.get("group_size")]] if self.group else []
        return tiling(self.sides, self.parts["weight_scale"].shape, stated)

    @property
    def has_few_levels(self) -> bool:
        return bool(self.group and self.group["num_bits"] <= 4)

    def measure(self) -> tuple[int, ...] | str:
        if not self.sides:
            return "is a packed weight without its size, {}.weight_shape"
        if not self.group:
            return "fits none of the config_groups in quantization_config"
        if not self.group["symmetric"] and "weight_zero_point" not in self.parts:
            return "is asymmetric, and lacks {}.weight_zero_point"
        scales, zeros = self.parts["weight_scale"], self.parts.get("weight_zero_point")
        unpacked = not zeros or zeros.count == scales.count
        fits = unpacked or (zeros and zeros.dtype == "I32" and len(scales.shape) == 2 == len(zeros.shape))
        return self.sides if fits and self.blocks and self.sides[:-1] == self.weight.shape[:-1] else MISFIT

    def upstream_reads(self, keeps_fp8: bool) -> bool:
        group, parts = only_group(self.config), {part for part in self.parts if not part.endswith(OWN)}
        parts -= {"weight", "weight_packed", "weight_scale"}
        if not group or not self.shape or len(self.shape) != 2:
            return False
        if not self.is_packed:
            known = self.config.get("format") in ("int-quantized", "naive-quantized")
            return known and group.get("strategy") in ("channel", "block") and not group.get("group_size") and not parts
        zeros = self.parts.get("weight_zero_point")
        return (
            (self.config.get("format"), group.get("strategy")) == ("pack-quantized", "group")
            and parts <= {"weight_shape", "weight_zero_point"}
            and self.weight.shape[-1] == self._row_words(group["num_bits"])
            and (not zeros or zeros.dtype == "I32")
        )

    def rows(self, read: Read, start: int, stop: int) -> Any:
        assert self.group and self.blocks
        bits, levels = self.group["num_bits"], read(self.weight, slice(start, stop))
        scales, padded = read(self.parts["weight_scale"]), self.weight.shape[-1] == self._row_words(bits)
        zeros = read(self.parts["weight_zero_point"]) if "weight_zero_point" in self.parts else np.zeros_like(scales)
        if self.is_packed:
            levels = fields(levels, bits, padded)[:, : self.sides[-1]] - np.float32(2 ** (bits - 1))
            if zeros.dtype == np.int32:  # they are packed down the columns
                zeros = fields(zeros.T, bits, padded).T[: len(scales)] - np.float32(2 ** (bits - 1))
        zeros, scales = (spread(each, self.sides, self.blocks, start, stop) for each in (zeros, scales))
        if "weight_g_idx" in self.parts and (groups := read(self.parts["weight_g_idx"])[:, 0]).min() >= 0:
            zeros, scales = (each[:, :: self.blocks[-1]][:, groups] for each in (zeros, scales))
        return (levels - zeros.astype(np.float32)) * scales


SCHEME = CompressedInt
