"""Loads tensor values. Only workers use this module, since it needs torch."""

import pickle
import zipfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from portkit.checkpoint.headers import has_note
from portkit.checkpoint.model import BITS, TensorInfo
from portkit.errors import InputError, first_line

DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64,
    "I32": torch.int32, "I16": torch.int16, "U32": torch.uint32, "I8": torch.int8, "U8": torch.uint8,
    "BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.uint8,
}  # fmt: skip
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
    infos = [TensorInfo(key, path, names[value.dtype], tuple(value.shape)) for key, value in content.items()]
    return [replace(info, note=load(info).numpy().tobytes()) if has_note(info) else info for info in infos]


def read(info: TensorInfo, rows: slice = slice(None), columns: slice = slice(None)) -> Any:
    """Return rows and columns of a tensor as a numpy matrix. This is the `Read` function that recipes are given."""
    width = _width(info)
    start, stop, _ = rows.indices(info.count // width)
    if info.offset is None or info.remote or columns == slice(None):
        part = load(info, start * width, stop * width).reshape(-1, width)[:, columns]
    else:  # so that only those columns are copied
        raw = np.memmap(info.file, mode="c", offset=info.offset, shape=info.nbytes)
        part = torch.from_numpy(raw).view(DTYPES[info.dtype]).reshape(-1, width)[rows, columns]
    return (part.float() if part.is_floating_point() else part).contiguous().numpy()


def _width(info: TensorInfo) -> int:
    return info.shape[-1] if len(info.shape) > 1 else 1


def _compute(info: TensorInfo, start: int, count: int) -> Any:
    assert info.recipe
    width = _width(info)
    first, last, step = start // width, -(-(start + count) // width), max(1, PIECE // width)
    rows = torch.empty(last - first, width, dtype=DTYPES[info.dtype])
    for row in range(first, last, step):
        rows[row - first :][:step] = torch.from_numpy(info.recipe.rows(read, row, min(row + step, last)))
    return rows.reshape(-1)[start - first * width :][:count]


def load(info: TensorInfo, start: int = 0, stop: int | None = None) -> Any:
    """Return the tensor in its stored dtype, or a flat slice of it if `stop` is given."""
    count = min(info.count, stop or info.count) - start
    if count == 0:
        flat = torch.empty(0, dtype=DTYPES[info.dtype])
    elif info.recipe:
        flat = _compute(info, start, count)
    elif info.offset is None:
        flat = _unpickle(info.file)[info.key].detach().reshape(-1).view(DTYPES[info.dtype])[start : start + count]
    else:
        width = BITS[info.dtype] // 8
        offset, end = info.offset + start * width, info.offset + info.nbytes
        if info.remote:
            raw = np.frombuffer(info.remote.read(offset, count * width, end), np.uint8)
        else:
            raw = np.fromfile(info.file, np.uint8, count * width, offset=offset)
        flat = torch.from_numpy(raw).view(DTYPES[info.dtype])
    return flat.reshape(info.shape) if stop is None else flat


def save(tensors: dict[str, TensorInfo], path: Path) -> None:
    save_file({name: load(info).clone() for name, info in tensors.items()}, path, {"format": "pt"})


def pieces(info: TensorInfo) -> Any:
    """Iterate over the values as float32, a few megabytes at a time, starting with a small chunk."""
    starts = [0, *range(1024, info.count, PIECE)]
    return (load(info, start, stop).float() for start, stop in zip(starts, [*starts[1:], info.count], strict=True))


def is_zero(info: TensorInfo) -> bool:
    return not any(piece.any() for piece in pieces(info))


def equal(first: TensorInfo, second: TensorInfo) -> bool:
    return first.shape == second.shape and all(map(torch.equal, pieces(first), pieces(second)))
