"""Implements `portkit.diff`, which compares two GGUFs, and computes the hashes by which a lock is compared with one."""

import hashlib
import math
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.errors import InputError
from portkit.events import SILENT, Reporter
from portkit.gguf_file.model import GgufModel, decode, same_shape
from portkit.gguf_file.types import tensor_type

ADDED, REMOVED, CHANGED = "only in the second", "only in the first", "changed"
RETYPED = "retyped"  # the same values, stored in another type


@dataclass(frozen=True)
class Change:
    name: str
    kind: str
    detail: str = ""
    error: float | None = None  # for a tensor: norm(first - second) / norm(first)
    row: int | None = None  # the row that differs most


@dataclass(frozen=True)
class Diff:
    """The differences between two GGUFs."""

    metadata: tuple[Change, ...]
    tensors: tuple[Change, ...]  # the worst first

    @property
    def same(self) -> bool:
        return not self.metadata and not self.tensors


def changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[Change]:
    return [
        Change(name, ADDED if name not in first else REMOVED if name not in second else CHANGED)
        for name in {**first, **second}
        if first.get(name) != second.get(name)
    ]


def metadata_hashes(model: GgufModel) -> dict[str, str]:
    return {key: hashlib.sha256(ascii(value).encode()).hexdigest() for key, value in model.header.metadata.items()}


def tensor_hashes(model: GgufModel, reporter: Reporter = SILENT) -> dict[str, str]:
    """Return a hash of each tensor's type, shape and bytes."""
    hashes = {}
    for name, (_, tensor) in model.tensors.items():
        digest = hashlib.sha256(f"{tensor.type} {list(tensor.shape)}".encode())
        for piece in model.pieces(name):
            digest.update(piece)
        hashes[name] = digest.hexdigest()
        reporter.progress(f"Reading {model.first.name}", len(hashes), len(model.tensors), "tensors")
    return hashes


def describe_difference(first: Any, second: Any, between: str = "against") -> str:
    """Describe two differing metadata values. Long ones are shown from the first index at which they diverge."""
    if (
        isinstance(first, (list, str))
        and type(first) is type(second)
        and max(len(first), len(second)) > (25 if isinstance(first, str) else 6)
    ):
        pairs = enumerate(zip(first, second, strict=False))
        at = next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
        count = 25 if isinstance(first, str) else 1
        return f"{first[at : at + count]!r:.80} {between} {second[at : at + count]!r:.80} at index {at}"
    return f"{format_value(first)} {between} {format_value(second)}"


def format_value(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float) else reprlib.repr(value)


def diff(first: str | os.PathLike[str], second: str | os.PathLike[str], *, reporter: Reporter = SILENT) -> Diff:
    """Return the metadata and tensors in which two GGUFs differ. Tensors are compared by value, whatever their types.

    Args:
        first: A GGUF file, or any shard of a split one.
        second: The file to compare with it.
        reporter: Gets the progress.
    """
    for path in (first, second):
        if not Path(path).is_file():
            raise InputError(f"There is no file {path}. Check the path.")
    a, b = GgufModel.read(Path(first)), GgufModel.read(Path(second))
    for path, tensor in (*a.tensors.values(), *b.tensors.values()):
        if tensor_type(tensor.type).number < 0:
            raise InputError(
                f"{path.name} stores {tensor.name} as {tensor.type}, which is newer than this portkit. Upgrade it."
            )
    metadata = []
    for change in changes(a.stored_metadata(), b.stored_metadata()):
        values = [each.header.metadata[change.name] for each in (a, b) if change.name in each.header.metadata]
        detail = (
            format_value(values[0])
            if not values[1:]
            else describe_difference(*values)
            if values[0] != values[1]
            else "stored in another type"
        )
        metadata.append(Change(change.name, change.kind, detail))
    tensors = changes(tensor_hashes(a, reporter), tensor_hashes(b, reporter))
    for number, change in enumerate(tensors):
        tensors[number] = _compare_tensor(change.name, a, b) if change.kind == CHANGED else change
        reporter.progress("Comparing values", number + 1, len(tensors), "tensors")
    tensors.sort(key=lambda change: -math.inf if change.error is None else -change.error)
    return Diff(tuple(metadata), tuple(tensors))


def _compare_tensor(name: str, a: GgufModel, b: GgufModel) -> Change:
    import numpy as np

    first, second = a.tensors[name][1], b.tensors[name][1]
    types = first.type if first.type == second.type else f"{first.type} against {second.type}"
    if not same_shape(first, second):
        return Change(name, CHANGED, f"shape {list(first.shape)} against {list(second.shape)}")
    squared_error, squared_norm, worst, start = 0.0, 0.0, (0.0, 0), 0
    for piece_a, piece_b in zip(a.pieces(name), b.pieces(name), strict=True):
        try:
            x, y = decode(piece_a, first, "f8"), decode(piece_b, second, "f8")
        except NotImplementedError:
            return Change(name, CHANGED, f"{types}, which can't be decoded")
        with np.errstate(all="ignore"):
            deltas = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, x - y)
            errors = np.nan_to_num(np.square(deltas).sum(-1), nan=np.inf, posinf=np.inf)
        squared_error, squared_norm = (
            squared_error + float(errors.sum()),
            squared_norm + float(np.square(x[np.isfinite(x)]).sum()),
        )
        worst, start = max(worst, (float(errors.max()), -start - int(errors.argmax()))), start + len(x)
    if not squared_error:
        return Change(name, RETYPED, types, 0.0)
    return Change(
        name, CHANGED, types, math.sqrt(squared_error / squared_norm) if squared_norm else math.inf, -worst[1]
    )
