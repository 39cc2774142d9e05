"""What passes between the caller and the worker that runs upstream."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.errors import InputError, size
from portkit.gguf_file.scan import Scan
from portkit.intake.options import Options
from portkit.patching.registry import all_patches
from portkit.upstream.planner import Recipe

PART = ".part"


class TooLarge(InputError):
    """A shard would be larger than `Options.largest_file`."""

    split = 0  # a value of upstream's --split-max-size that may do, if any can


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int

    def size(self, bits: float, fallback_bits: float) -> int:
        """llama-quantize falls back to a wider type where a row doesn't fill a K-quant's blocks."""
        return int(math.prod(self.shape) * (fallback_bits if self.shape and self.shape[-1] % 256 else bits) / 8)


@dataclass(frozen=True)
class PlannedFile:
    path: Path
    tensors: tuple[PlannedTensor, ...]
    header_bytes: int  # an estimate

    def size(self, bits: tuple[float, float] | None = None) -> int:
        """As planned, or with the matrices that are not kept in F32 at these many bits a weight."""
        if bits is None:
            return self.header_bytes + sum(tensor.nbytes for tensor in self.tensors)
        resized = [tensor for tensor in self.tensors if tensor.type in ("F16", "BF16", "Q8_0")]
        return self.size() + sum(tensor.size(*bits) - tensor.nbytes for tensor in resized)


@dataclass(frozen=True)
class Quantizing:
    """The type to make of the lossless tensors as they are written."""

    recipe: Recipe
    folder: Path  # of the planner and libggml-base
    keeps_levels: bool = False


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    folder: Path
    arguments: tuple[str, ...]
    patches: tuple[str, ...]
    options: Options
    then_bits: float = 0  # bits a weight of a second file that will be made from this one
    miniature: bool = False  # it has no tokenizer, and the runtime is its judge
    by_atlas: bool = False  # no miniature of it has run
    consumer: Callable[[Iterator[memoryview]], Any] | None = None  # it gets each file's bytes, and nothing is stored
    adapted: Mapping[str, bool] = field(default_factory=dict)  # whether the runtime adapts each kind of matrix
    quantizing: Quantizing | None = None

    @property
    def final(self) -> bool:
        return not self.then_bits and not self.miniature

    @property
    def checked(self) -> bool:
        return not self.consumer and not self.miniature

    @property
    def excuse(self) -> str | None:
        """Why a check that doesn't ask the runtime may only warn. It can't know what a port's own patch mends."""
        own = next((name for name in self.patches if name not in all_patches()), None)
        return self.options.excuse or (own and f"the port's own patch {own}. Prove the file with --verify")

    @property
    def plan_only(self) -> bool:
        return "dry_run" in self.options.asked

    def check_sizes(self, plan: tuple[PlannedFile, ...], sizes: list[int]) -> None:
        planned, file = max(zip(sizes, plan, strict=True), key=lambda each: each[0])
        if (most := self.options.largest_file) and planned > most and self.final and not self.consumer:
            what = "A shard" if file.tensors[1:] or not file.tensors else f"{file.tensors[0].name} alone"
            error = TooLarge(f"{what} takes {size(planned)}, and a file may have {size(most)}. Raise --split-max-size.")
            if file.tensors[1:]:
                error.split = int(0.95 * most / planned * sum(each.nbytes for each in file.tensors))
            raise error

    def disk_needed(self, plan: tuple[PlannedFile, ...]) -> int:
        needed = sum(file.size() for file in plan)
        if self.then_bits:
            bits = (self.then_bits, max(self.then_bits, 8.5))
            needed += sum(tensor.size(*bits) for file in plan for tensor in file.tensors)
        return needed


@dataclass(frozen=True)
class Outcome:
    plan: tuple[PlannedFile, ...]
    scans: tuple[Scan, ...]  # one for each file that was written
    fired: tuple[str, ...]
    printed: tuple[str, ...]  # by a run that planned no file
    opened: tuple[str, ...]  # those of the checkpoint's `files` that Python opened
    consumed: tuple[Any, ...] = ()  # the consumer's result for each file
