"""Defines the job sent to the worker that runs llama.cpp's converter, and the result that comes back."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from portkit.checkpoint import Checkpoint
from portkit.errors import InputError, format_size
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.scan import Scan
from portkit.options import Options
from portkit.patching.registry import all_patches
from portkit.quantization.sizes import SIZE_MARGIN, estimate_size
from portkit.runtime.quantize_settings import QuantizeSettings
from portkit.upstream.flags import UpstreamFlags

if TYPE_CHECKING:
    from portkit.wrappers.lossless_model import LosslessModel

PART = ".part"
T = TypeVar("T")
# Runs in the worker once the output is planned. It gets the output too, if one is stored: reading a tensor writes it.
Consumer = Callable[["LosslessModel", GgufModel | None], T]


class TooLarge(InputError):
    """A shard would exceed the limit on a file's size."""

    split = 0  # a value of upstream's --split-max-size that should fit, or 0 if none can


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class PlannedFile:
    path: Path
    tensors: tuple[PlannedTensor, ...]
    header_bytes: int  # an estimate

    def size(self, outtype: str | None = None) -> int:
        """Return the size as planned, or an estimate of it with the matrices in another output type."""
        resized = {each.name: each for each in self.tensors if outtype and each.type in ("F32", "F16", "BF16", "Q8_0")}
        resized = {name: each for name, each in resized.items() if each.type != "F32" or self.is_all_float32}
        kept = sum(each.nbytes for each in self.tensors if each.name not in resized)
        head = "output.weight" if "output.weight" in resized else "token_embd.weight"
        shapes = {name: each.shape for name, each in resized.items()}
        return self.header_bytes + kept + (estimate_size(shapes, outtype, head) if outtype else 0)

    @property
    def is_all_float32(self) -> bool:
        return all(each.type == "F32" for each in self.tensors)


@dataclass(frozen=True)
class Quantizing:
    """The settings for quantizing the lossless tensors as they are written."""

    recipe: QuantizeSettings
    folder: Path  # of the planner and libggml-base
    keeps_levels: bool = False
    stored: Path | None = None  # a folder of blocks that GPTQ has rounded, by tensor


@dataclass(frozen=True)
class ConverterJob:
    checkpoint: Checkpoint
    folder: Path
    arguments: tuple[str, ...]
    patches: tuple[str, ...]
    options: Options
    flags: UpstreamFlags
    largest_file: int | None = None  # bytes
    then_type: str | None = None  # of a second file that llama-quantize will make from this one
    miniature: bool = False  # it has no tokenizer, and is checked only by running it
    consumer: Consumer[Any] | None = None
    stores: bool = True  # if not, the conversion ends with its consumer
    adapted: Mapping[str, bool] = field(default_factory=dict)  # whether the runtime adapts each kind of matrix
    quantizing: Quantizing | None = None

    @property
    def final(self) -> bool:
        return not self.then_type and not self.miniature

    @property
    def checked(self) -> bool:
        return self.stores and not self.miniature

    @property
    def warn_only_reason(self) -> str | None:
        """The reason, if any, that static checks only warn. They can't know what a port's own patch fixes."""
        return reason_to_only_warn(self.options, self.patches)

    @property
    def plan_only(self) -> bool:
        return "dry_run" in self.flags

    def check_sizes(self, plan: tuple[PlannedFile, ...], sizes: list[int]) -> None:
        planned, file = max(zip(sizes, plan, strict=True), key=lambda each: each[0])
        if (cap := self.largest_file) and planned > cap and self.final:
            what = "A shard" if file.tensors[1:] or not file.tensors else f"{file.tensors[0].name} alone"
            error = TooLarge(
                f"{what} takes {format_size(planned)}, and a file may have {format_size(cap)}. Raise --split-max-size."
            )
            if file.tensors[1:]:
                error.split = int(0.95 * cap / planned * sum(each.nbytes for each in file.tensors))
            raise error

    def disk_needed(self, plan: tuple[PlannedFile, ...]) -> int:
        second = sum(file.size(self.then_type) for file in plan) if self.then_type else 0
        return sum(file.size() for file in plan) + math.ceil(SIZE_MARGIN * second)


def reason_to_only_warn(options: Options, patches: Iterable[str] = ()) -> str | None:
    """Return why a failed check only warns: a patch was left out on purpose, or a port's own patch may fix it."""
    if options.without:
        return f"--without {options.without[0]}. Don't use this file"
    port_patch = next((name for name in patches if name not in all_patches()), None)
    return port_patch and f"the port's own patch {port_patch}. Only the proof shows whether that is right"


@dataclass(frozen=True)
class ConverterResult:
    plan: tuple[PlannedFile, ...]
    scans: tuple[Scan, ...]  # one for each file that was written
    fired: tuple[str, ...]
    printed: tuple[str, ...]  # by a run that planned no file
    opened: tuple[str, ...]  # those of the checkpoint's `files` that Python opened
    consumed: Any = None  # the consumer's result
