"""A view of a checkpoint in which LoRA pairs are added to its weights as they are read."""

from dataclasses import dataclass, replace
from typing import Any

from portkit.checkpoint.model import Checkpoint, Read, TensorInfo


@dataclass(frozen=True)
class Adapted:
    weight: TensorInfo
    a: TensorInfo
    b: TensorInfo
    scale: float
    transposed: bool  # the weight has its inputs first

    def rows(self, read: Read, start: int, stop: int) -> Any:
        """In float64, where the order of the sum, which differs between processors, hardly reaches a float32."""
        rows = slice(start, stop)
        left, right = (
            (read(self.a, columns=rows).T, read(self.b).T) if self.transposed else (read(self.b, rows), read(self.a))
        )
        total = (left.astype("f8") * self.scale) @ right.astype("f8")
        total += read(self.weight, rows)
        return total.astype("f4")


def with_pairs(base: Checkpoint, pairs: dict[str, Adapted]) -> Checkpoint:
    sums = {
        name: TensorInfo(name, pair.weight.file, "F32", pair.weight.shape, recipe=pair) for name, pair in pairs.items()
    }
    return replace(base, tensors=base.tensors | sums, derived=True)
