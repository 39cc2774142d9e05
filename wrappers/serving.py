"""Supplies llama.cpp's converter with the tensors that are not in its staged folder.

These are a derived checkpoint's tensors, and every tensor on a system without symlinks. The staged weight file is
empty, so a converter that reads it in some other way fails instead of writing wrong values.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.model import TensorInfo
from portkit.checkpoint.staging import STAND_IN, placeholder_targets
from portkit.patching import Original, Upstream


@dataclass(frozen=True)
class Computed:
    """A stand-in for gguf-py's LocalTensor, whose values are computed or fetched when they are read."""

    info: TensorInfo
    dtype: str
    shape: tuple[int, ...]

    def mmap_bytes(self) -> Any:
        return tensors.load(self.info).reshape(-1).view(torch.uint8).numpy()

    def piece(self, start: int, count: int) -> Any:
        return tensors.load(self.info, start, start + count)


@contextmanager
def _redirect_reads(real_paths: dict[Path, Path], upstream: Upstream) -> Iterator[None]:
    def load(original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        real_path = real_paths.get(Path(path)) if isinstance(path, (str, Path)) else None
        return original(type(path)(real_path) if real_path else path, *args, **kwargs)

    with ExitStack() as stack:
        if real_paths:
            opening = "gguf.utility.SafetensorsLocal.__init__"
            stack.enter_context(upstream.hook(opening, lambda original, _, path: load(original, path)))
            for target in ("torch.load", "safetensors.torch.load_file"):
                stack.enter_context(upstream.hook(target, load))
        yield


@contextmanager
def serve_tensors(checkpoint: Checkpoint, folder: Path, upstream: Upstream) -> Iterator[None]:
    if not checkpoint.derived:
        with _redirect_reads(placeholder_targets(checkpoint, folder), upstream):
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
