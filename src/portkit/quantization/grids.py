"""Describes the block types that GPTQ can write: the values that a group of weights can take, and their bytes.

In each type, a weight is `step * level + offset`. A group of 16 or 32 weights shares its step and its offset. In a
block of one group, they are float16 numbers. In a block of several, they are integers times the block's float16 units.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from portkit.gguf_file.types import LARGEST_HALF, tensor_type

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Fields:
    """The contents of some blocks, with one block in each row."""

    codes: Any  # the index of each weight's level
    steps: Any  # the integer of each group, in a block of several groups
    offsets: Any
    step_unit: Any  # as the two bytes of a float16
    offset_unit: Any


@dataclass(frozen=True)
class Grid:
    levels: tuple[int, ...]
    group: int
    layout: Callable[[Fields], list[Any]]  # returns a block's parts, in the order of ggml's struct
    has_offset: bool = False
    largest_integer: int = 0  # of a step or an offset, or 0 if a block has one group

    def nearest(self, values: Any) -> Any:
        """Replace each value with the nearest level, in place."""
        low, high = self.levels[0], self.levels[-1]
        if high - low < len(self.levels):
            return values.round_().clamp_(low, high)
        halves = values.clamp_(low, high).sub_(low).mul_(2).int()
        return _nearest_levels(self.levels, values.device).index_select(0, halves.view(-1)).view_as(values)

    def storable(self, values: Any, unit: Any) -> Any:
        """Return the nearest steps or offsets that a block with this unit can store."""
        if not self.largest_integer:
            return as_half(values)
        lowest = 0 if self.has_offset else -self.largest_integer - 1
        return _integers(values, unit).clamp_(lowest, self.largest_integer) * unit


@cache
def _nearest_levels(levels: tuple[int, ...], device: Any) -> Any:
    """Return the nearest level for each interval of one half, from the lowest level on."""
    table = torch.tensor(levels, dtype=torch.float32, device=device)
    middles = torch.arange(levels[0], levels[-1] + 1, 0.5, device=device) + 0.25
    return table[(middles[:, None] - table).abs().argmin(1)]


def as_half(values: Any) -> Any:
    return values.clamp(-LARGEST_HALF, LARGEST_HALF).half().float()


def _integers(values: Any, unit: Any) -> Any:
    return torch.where(unit == 0, 0, values / unit).round_()


def _bits(values: Any, first: int, count: int, stride: int) -> Any:
    """Pack `count` bits of each value, from bit `first` on. A byte holds values that are `stride` apart."""
    fields = (values >> first & (1 << count) - 1).to(torch.uint8).view(len(values), -1, 8 // count, stride)
    shifts = torch.arange(0, 8, count, dtype=torch.uint8, device=values.device)
    return (fields << shifts[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def _six_bit_pairs(block: Fields) -> Any:
    """Pack the eight steps and offsets of a Q4_K or Q5_K block into twelve bytes."""
    (steps, later_steps), (offsets, later_offsets) = block.steps.split(4, 1), block.offsets.split(4, 1)
    parts = [steps | later_steps >> 4 << 6, offsets | later_offsets >> 4 << 6]
    return torch.cat([*parts, later_steps & 15 | (later_offsets & 15) << 4], 1)


def _signed(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


def _unsigned(bits: int) -> tuple[int, ...]:
    return tuple(range(2**bits))


GRIDS = {
    "Q4_0": Grid(_signed(4), 32, lambda b: [b.step_unit, _bits(b.codes, 0, 4, 16)]),
    "Q5_0": Grid(_signed(5), 32, lambda b: [b.step_unit, _bits(b.codes, 4, 1, 1), _bits(b.codes, 0, 4, 16)]),
    "Q4_1": Grid(_unsigned(4), 32, lambda b: [b.step_unit, b.offset_unit, _bits(b.codes, 0, 4, 16)], True),
    "Q5_1": Grid(_unsigned(5), 32, lambda b: [
        b.step_unit, b.offset_unit, _bits(b.codes, 4, 1, 1), _bits(b.codes, 0, 4, 16)], True),
    "IQ4_NL": Grid(IQ4_LEVELS, 32, lambda b: [b.step_unit, _bits(b.codes, 0, 4, 16)]),
    "IQ4_XS": Grid(IQ4_LEVELS, 32, lambda b: [
        b.step_unit, _bits(b.steps + 32, 4, 2, 1), _bits(b.steps + 32, 0, 4, 1), _bits(b.codes, 0, 4, 16)], False, 31),
    "Q2_K": Grid(_unsigned(2), 16, lambda b: [
        b.steps | b.offsets << 4, _bits(b.codes, 0, 2, 32), b.step_unit, b.offset_unit], True, 15),
    "Q3_K": Grid(_signed(3), 16, lambda b: [
        _bits(b.codes, 2, 1, 32), _bits(b.codes, 0, 2, 32), _bits(b.steps + 32, 0, 4, 8), _bits(b.steps + 32, 4, 2, 4),
        b.step_unit], False, 31),
    "Q4_K": Grid(_unsigned(4), 32, lambda b: [
        b.step_unit, b.offset_unit, _six_bit_pairs(b), _bits(b.codes, 0, 4, 32)], True, 63),
    "Q5_K": Grid(_unsigned(5), 32, lambda b: [
        b.step_unit, b.offset_unit, _six_bit_pairs(b), _bits(b.codes, 4, 1, 32), _bits(b.codes, 0, 4, 32)], True, 63),
    "Q6_K": Grid(_signed(6), 16, lambda b: [
        _bits(b.codes, 0, 4, 64), _bits(b.codes, 4, 2, 32), b.steps & 255, b.step_unit], False, 127),
}  # fmt: skip


def pack(kind: str, levels: Any, steps: Any, offsets: Any, step_units: Any, offset_units: Any) -> Any:
    """Return rows of ggml's blocks, from each weight's level, each group's step and offset, and each block's units."""
    grid, count = GRIDS[kind], levels.numel() // tensor_type(kind).block
    table = torch.tensor(grid.levels, dtype=torch.float32, device=levels.device)
    codes = torch.searchsorted(table, levels.reshape(count, -1).contiguous(), out_int32=True)
    steps, offsets = steps.reshape(count, -1), offsets.reshape(count, -1)
    units = [step_units.reshape(count, 1), offset_units.reshape(count, 1)] if grid.largest_integer else [steps, offsets]
    integers = [_integers(values, unit).int() for values, unit in zip((steps, offsets), units, strict=True)]
    stored = [units[0], -units[1] if grid.largest_integer else units[1]]  # K-quants subtract their offsets
    parts = grid.layout(
        Fields(codes, *integers, *(unit.half().flatten().view(torch.uint8).view(count, 2) for unit in stored))
    )
    return torch.cat([part.to(torch.uint8) for part in parts], 1).view(len(levels), -1).cpu().numpy()
