"""Reads the names and shapes in a weight file, and notices broken downloads."""

import math
import re
import sys
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import hub
from portkit.checkpoint.model import TensorInfo
from portkit.checkpoint.source import Source
from portkit.errors import InputError, size
from portkit.system.text import check_download, parse_object

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_TENSORS = 1_000_000
BITS = {
    "F64": 64, "I64": 64, "U64": 64, "F32": 32, "I32": 32, "U32": 32, "F16": 16, "BF16": 16, "I16": 16, "U16": 16,
    "I8": 8, "U8": 8, "BOOL": 8, "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "F4": 4,
}  # fmt: skip
ONES = {"F32": b"\x00\x00\x80\x3f", "BF16": b"\x80\x3f", "F16": b"\x00\x3c"}
NOTES, MAX_NOTE = re.compile(r"\.(quant_state\.\w+|weight_shape|weight_format)$"), 1024
AGAIN = "Download it again."


def read_tensors(path: Path, name: str) -> list[TensorInfo]:
    length = check_download(path, name)
    if length == 0:
        raise InputError(f"{name} is empty. {AGAIN}")
    if name.endswith(".safetensors"):
        return [_with_note(info) if has_note(info) else info for info in _read_safetensors(path, name, length)]
    with path.open("rb") as file:
        start = file.read(2)
    if start == b"PK" and not zipfile.is_zipfile(path):
        raise InputError(f"{name} is cut short: its archive has no end. {AGAIN}")
    if start not in (b"PK", b"\x80\x02"):
        raise InputError(f"{name} is not a PyTorch weight file. {AGAIN}")
    tensors: list[TensorInfo] = worker.run("portkit.checkpoint.tensors:list_pickled", path, name)
    return tensors


def has_note(info: TensorInfo) -> bool:
    return info.dtype[0] in "IU" and info.count <= MAX_NOTE and bool(NOTES.search(info.key))


def _with_note(info: TensorInfo) -> TensorInfo:
    with info.file.open("rb") as file:
        file.seek(info.offset or 0)
        return replace(info, note=file.read(info.count * BITS[info.dtype] // 8))


def _read_safetensors(path: Path, name: str, length: int) -> list[TensorInfo]:
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(8), "little")
        if header_length > MAX_HEADER_BYTES:
            raise InputError(
                f"{name} is not a safetensors file: its header would be past the limit of "
                f"{size(MAX_HEADER_BYTES)}. {AGAIN}"
            )
        if length < 8 + header_length:
            raise InputError(f"{name} is cut short inside its header. {AGAIN}")
        raw = file.read(header_length)
    if raw.count(b'"data_offsets"') > MAX_TENSORS:
        raise InputError(
            f"{name} holds more tensors than the limit of {MAX_TENSORS:,}. Check that it's the right file."
        )
    try:
        header = parse_object(raw.decode(), f"The header of {name}")
    except UnicodeDecodeError as error:
        raise InputError(f"The header of {name} is not text. {AGAIN}") from error
    by_mlx = isinstance(about := header.pop("__metadata__", None), dict) and about.get("format") == "mlx"
    start, end, tensors = 8 + header_length, 0, []
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # shared, since a mixture has tens of thousands of tensors
    spans = {key: _span(key, entry, name) for key, entry in header.items()}
    for key in sorted(spans, key=spans.__getitem__):
        if spans[key][0] < end:
            raise InputError(f"{name} is damaged: {key} overlaps another tensor. {AGAIN}")
        shape = tuple(header[key]["shape"])
        dtype, shape = sys.intern(header[key]["dtype"]), shapes.setdefault(shape, shape)
        tensors.append(TensorInfo(key, path, dtype, shape, start + spans[key][0], by_mlx=by_mlx))
        end = spans[key][1]
    if length < start + end:
        raise InputError(
            f"{name} is cut short: its header needs {start + end:,} bytes and the file has {length:,}. {AGAIN}"
        )
    return tensors


def _span(key: str, entry: Any, name: str) -> tuple[int, int]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if len(shape) <= 16 and all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            if dtype not in BITS:
                raise InputError(f"{name}: {key} has the type {dtype}, which can't be converted. Use float weights.")
            if math.prod(shape) * BITS[dtype] != 8 * (end - begin):
                raise InputError(
                    f"{name} is damaged: {key} has the shape {shape}, which doesn't fit its "
                    f"{end - begin:,} bytes. {AGAIN}"
                )
            return begin, end
    raise InputError(f"{name} is damaged: the header's entry for {key} is malformed. {AGAIN}")


def hollow_copy(source: Source, name: str, folder: Path) -> Path:
    """A sparse stand-in for a file on the hub: its real header and notes, zeros for weights, and ones for scales."""
    assert source.repo and source.revision
    start, length = hub.read_range(source.repo, source.revision, name, 0, 2**16)
    needed = 8 + int.from_bytes(start[:8], "little")
    if len(start) < needed <= min(length, MAX_HEADER_BYTES):
        start, _ = hub.read_range(source.repo, source.revision, name, 0, needed)
    path = folder / name.replace("/", "--")
    with path.open("wb") as file:
        file.write(start[:needed])
        file.truncate(length)
        file.flush()
        tensors, notes = {tensor.key: tensor for tensor in read_tensors(path, name)}, dict[object, bytes]()
        for key, tensor in tensors.items():
            if tensor.count == 1 and tensor.dtype in ONES and tensor.offset:
                file.seek(tensor.offset)
                file.write(ONES[tensor.dtype])
            elif tensor.note and tensor.offset:  # one request serves every layer's weight of that name and size
                weight = tensors.get(stem := NOTES.sub("", key)) or tensors.get(f"{stem}.weight_packed")
                if (alike := (re.sub(r"\.\d+\.", ".", key), weight and weight.shape)) not in notes or len(
                    notes[alike]
                ) > len(tensor.note):
                    notes[alike] = hub.read_range(source.repo, source.revision, name, tensor.offset, len(tensor.note))[
                        0
                    ]
                file.seek(tensor.offset)
                file.write(notes[alike].ljust(len(tensor.note)))
    return path
