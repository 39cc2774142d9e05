"""Hands upstream the tensors that its folder doesn't hold: a derived checkpoint's, and all where there are no links.

Its staged weight file is empty, so a converter that reads that file in some other way fails, and can't go wrong.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.model import TensorInfo
from portkit.checkpoint.staging import STAND_IN, unlinked
from portkit.patching import Original, Upstream


@dataclass(frozen=True)
class Computed:
    """It stands for one of gguf-py's LocalTensor."""

    info: TensorInfo
    dtype: str
    shape: tuple[int, ...]

    def mmap_bytes(self) -> Any:
        return tensors.load(self.info).reshape(-1).view(torch.uint8).numpy()

    def piece(self, start: int, count: int) -> Any:
        return tensors.load(self.info, start, start + count)


@contextmanager
def _sent_on(real: dict[Path, Path], upstream: Upstream) -> Iterator[None]:
    def load(original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        found = real.get(Path(path)) if isinstance(path, (str, Path)) else None
        return original(type(path)(found) if found else path, *args, **kwargs)

    with ExitStack() as stack:
        if real:
            opening = "gguf.utility.SafetensorsLocal.__init__"
            stack.enter_context(upstream.hook(opening, lambda original, _, path: load(original, path)))
            for target in ("torch.load", "safetensors.torch.load_file"):
                stack.enter_context(upstream.hook(target, load))
        yield


@contextmanager
def served(checkpoint: Checkpoint, folder: Path, upstream: Upstream) -> Iterator[None]:
    if not checkpoint.derived:
        with _sent_on(unlinked(checkpoint, folder), upstream):
            yield
        return
    utility = upstream["gguf.utility"]

    def entry(info: TensorInfo) -> Any:
        if info.offset is None or info.remote:
            return Computed(info, info.dtype, info.shape)
        span = utility.LocalTensorRange(info.file, info.offset, info.nbytes)
        return utility.LocalTensor(info.dtype, info.shape, span)

    def read_header(original: Original, file: Any, filename: Path) -> None:
        original(filename)
        if Path(filename) == folder / STAND_IN:
            file.tensors = {name: entry(checkpoint.tensors[name]) for name in sorted(checkpoint.tensors)}

    with upstream.hook("gguf.utility.SafetensorsLocal.__init__", read_header):
        yield
