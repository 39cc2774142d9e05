"""Loads tensor values. Only workers use this module, since it needs torch."""

import pickle
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from portkit.checkpoint.headers import BITS
from portkit.checkpoint.model import TensorInfo
from portkit.errors import InputError, first_line

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.uint8,
}  # fmt: skip
FLOATS = ("F64", "F32", "F16", "BF16")
PIECE = 2**22


@lru_cache(maxsize=2)
def _unpickle(path: Path) -> Any:
    return torch.serialization.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def list_pickled(path: Path, name: str) -> list[TensorInfo]:
    try:
        content = _unpickle(path)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{name} holds pickled objects that are not plain tensors, and loading them would run code. "
            "If you trust it, save its state dict as safetensors."
        ) from error
    except Exception as error:
        raise InputError(f"{name} is damaged ({first_line(error)}). Download it again.") from error
    names = {dtype: spelling for spelling, dtype in reversed(DTYPES.items())}
    if not isinstance(content, dict) or not all(getattr(value, "dtype", None) in names for value in content.values()):
        raise InputError(f"{name} is not a state dict of tensors. Save the model with save_pretrained().")
    return [TensorInfo(key, path, names[value.dtype], tuple(value.shape)) for key, value in content.items()]


def load(info: TensorInfo, start: int = 0, stop: int | None = None) -> Any:
    """The tensor in its stored type, or a flat part of it."""
    count = min(info.count, stop or info.count) - start
    if info.offset is None:
        flat = _unpickle(info.file)[info.key].detach().reshape(-1)[start : start + count]
    elif count == 0:
        flat = torch.empty(0, dtype=DTYPES[info.dtype])
    else:
        width = BITS[info.dtype] // 8
        raw = np.fromfile(info.file, np.uint8, count * width, offset=info.offset + start * width)
        flat = torch.from_numpy(raw).view(DTYPES[info.dtype])
    return flat.reshape(info.shape) if stop is None else flat


def pieces(info: TensorInfo) -> Any:
    """The values as float32, a few megabytes at a time, starting with a small piece."""
    starts = [0, *range(1024, info.count, PIECE)]
    return (load(info, start, stop).float() for start, stop in zip(starts, [*starts[1:], info.count], strict=True))


def is_zero(info: TensorInfo) -> bool:
    return not any(piece.any() for piece in pieces(info))


def equal(first: TensorInfo, second: TensorInfo) -> bool:
    return first.shape == second.shape and all(map(torch.equal, pieces(first), pieces(second)))
