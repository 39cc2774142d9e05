"""Merges LoRA pairs into a checkpoint lazily: each is added to its weight when that is read."""

from dataclasses import dataclass, replace
from typing import Any

from portkit.checkpoint.model import Checkpoint, Read, TensorInfo


@dataclass(frozen=True)
class Adapted:
    weight: TensorInfo
    a: TensorInfo
    b: TensorInfo
    scale: float
    transposed: bool  # the weight is stored as (inputs, outputs)

    def rows(self, read: Read, start: int, stop: int) -> Any:
        """Return merged rows. They are summed in float64, so a CPU's summation order rarely changes the float32."""
        rows = slice(start, stop)
        left, right = (
            (read(self.a, columns=rows).T, read(self.b).T) if self.transposed else (read(self.b, rows), read(self.a))
        )
        total = (left.astype("f8") * self.scale) @ right.astype("f8")
        total += read(self.weight, rows)
        return total.astype("f4")


def with_pairs(base: Checkpoint, pairs: dict[str, Adapted]) -> Checkpoint:
    merged = {
        name: TensorInfo(name, pair.weight.file, "F32", pair.weight.shape, recipe=pair) for name, pair in pairs.items()
    }
    return replace(base, tensors=base.tensors | merged, derived=True)
