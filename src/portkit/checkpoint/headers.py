"""Reads the tensor names and shapes in a weight file, and detects broken downloads."""

import math
import re
import sys
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checkpoint.hub import client as hub
from portkit.checkpoint.hub.streaming import RemoteFile
from portkit.checkpoint.model import BITS, TensorInfo
from portkit.checkpoint.source import Source
from portkit.errors import InputError, format_size
from portkit.system import worker
from portkit.system.text import check_download, parse_object
from portkit.system.worker import Worker

if TYPE_CHECKING:
    from portkit.checkpoint import tensors as torch_tensors
else:
    torch_tensors = worker.module("portkit.checkpoint.tensors")

MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
MAX_TENSORS = 1_000_000
ONES = {"F32": b"\x00\x00\x80\x3f", "BF16": b"\x80\x3f", "F16": b"\x00\x3c"}
NOTES, MAX_NOTE = re.compile(r"\.(quant_state\.\w+|weight_shape|weight_format)$"), 1024
AGAIN = "Download it again."
ReadAt = Callable[[int, int], bytes | bytearray]  # (offset, count) -> bytes


def read_tensors(path: Path, name: str) -> list[TensorInfo]:
    length = check_download(path, name)
    if length == 0:
        raise InputError(f"{name} is empty. {AGAIN}")
    if name.endswith(".safetensors"):
        return _with_notes(_read_safetensors(read := partial(_read_at, path), path, name, length), read)
    with path.open("rb") as file:
        start = file.read(2)
    if start == b"PK" and not zipfile.is_zipfile(path):
        raise InputError(f"{name} is cut short: its archive has no end. {AGAIN}")
    if start not in (b"PK", b"\x80\x02"):
        raise InputError(f"{name} is not a PyTorch weight file. {AGAIN}")
    return Worker().run(torch_tensors.list_pickled, path, name)


def remote_tensors(remote: RemoteFile, name: str) -> list[TensorInfo]:
    infos = _read_safetensors(remote.peek, Path(name), name, remote.size)
    return [replace(info, remote=remote) for info in _with_notes(infos, remote.peek)]


def has_note(info: TensorInfo) -> bool:
    return info.dtype[0] in "IU" and info.count <= MAX_NOTE and bool(NOTES.search(info.key))


def _with_notes(infos: list[TensorInfo], read: ReadAt) -> list[TensorInfo]:
    return [
        replace(info, note=bytes(read(info.offset or 0, info.nbytes))) if has_note(info) else info for info in infos
    ]


def _read_at(path: Path, start: int, count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(count)


def _read_safetensors(read: ReadAt, path: Path, name: str, length: int) -> list[TensorInfo]:
    header_length = int.from_bytes(read(0, 8), "little")
    if header_length > MAX_HEADER_BYTES:
        raise InputError(
            f"{name} is not a safetensors file: its header would be past the limit of "
            f"{format_size(MAX_HEADER_BYTES)}. {AGAIN}"
        )
    if length < 8 + header_length:
        raise InputError(f"{name} is cut short inside its header. {AGAIN}")
    raw = read(8, header_length)
    if raw.count(b'"data_offsets"') > MAX_TENSORS:
        raise InputError(
            f"{name} holds more tensors than the limit of {MAX_TENSORS:,}. Check that it's the right file."
        )
    try:
        header = parse_object(raw.decode(), f"The header of {name}")
    except UnicodeDecodeError as error:
        raise InputError(f"The header of {name} is not text. {AGAIN}") from error
    by_mlx = isinstance(metadata := header.pop("__metadata__", None), dict) and metadata.get("format") == "mlx"
    start, end, tensors = 8 + header_length, 0, []
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # shared, since an MoE model has tens of thousands of tensors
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


def headers_only_copy(source: Source, name: str, folder: Path) -> Path:
    """Write a sparse copy of a hub file: the real header and metadata tensors, zero weights, and scalars set to 1."""
    length = (original := hub.HubFile.at(*source.on_hub(name))).stated()[0]
    start = original.read(0, min(length, 2**16))
    if len(start) < (needed := 8 + int.from_bytes(start[:8], "little")) <= min(length, MAX_HEADER_BYTES):
        start = original.read(0, needed)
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
            elif tensor.note and tensor.offset:  # fetch once for all layers with this name and weight shape
                weight = tensors.get(stem := NOTES.sub("", key)) or tensors.get(f"{stem}.weight_packed")
                cache_key = (re.sub(r"\.\d+\.", ".", key), weight and weight.shape)
                if cache_key not in notes or len(notes[cache_key]) > len(tensor.note):
                    notes[cache_key] = bytes(original.read(tensor.offset, len(tensor.note)))
                file.seek(tensor.offset)
                file.write(notes[cache_key].ljust(len(tensor.note)))
    return path
