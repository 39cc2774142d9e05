"""Checks that a GGUF is whole and that its values are finite, in one pass over its bytes."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from portkit.errors import ConversionError, InputError
from portkit.gguf_file.header import GgufTensor, parse_header
from portkit.gguf_file.types import FloatFields, tensor_type
from portkit.system.machine import read_chunks

PIECE = 2**20


@dataclass(frozen=True)
class Scan:
    size: int
    sha256: str
    not_finite: tuple[GgufTensor, ...]


class Stream:
    """Reads bytes from a sequence of chunks, and copies them only when a read spans more than one."""

    def __init__(self, chunks: Iterable[memoryview]) -> None:
        self.chunks, self.rest, self.position = iter(chunks), memoryview(b""), 0

    def read(self, count: int) -> memoryview:
        data, self.rest = self.rest[:count], self.rest[count:]
        if len(data) < count:
            joined = bytearray(data)
            while len(joined) < count and (chunk := next(self.chunks, None)) is not None:
                self.rest = chunk[count - len(joined) :]
                joined += chunk[: count - len(joined)]
            data = memoryview(joined)
        self.position += len(data)
        return data


def is_finite(data: bytes | memoryview, kind: str, byte_order: str = "<") -> bool:
    import numpy as np

    item, floats, exponent = cast(FloatFields, tensor_type(kind).floats)
    values = np.frombuffer(data, (byte_order if kind in ("F32", "F16") else "<") + item)
    if floats != slice(None):
        values = values.reshape(-1, tensor_type(kind).block_bytes // values.itemsize)[:, floats]
    if not values.size:
        return True
    # Viewed as integers, the signed maximum is the largest positive float, and the unsigned one the most negative.
    sign = 1 << 8 * values.itemsize - 1
    return bool(values.view(values.dtype.str.replace("u", "i")).max() < exponent and values.max() < sign | exponent)


def not_finite(chunks: Iterable[memoryview], strict: bool = True) -> tuple[GgufTensor, ...]:
    """Return the tensors that contain a NaN or an Inf. With `strict`, only padding may follow the last tensor."""
    stream, faulty = Stream(chunks), []
    try:
        header = parse_header(stream.read, "The output")
    except InputError as error:
        raise ConversionError(str(error)) from error
    for tensor in sorted(header.tensors, key=lambda tensor: tensor.offset):
        stream.read(max(0, tensor.offset - stream.position))
        step = PIECE - PIECE % (tensor_type(tensor.type).block_bytes or 1)
        # Clamp bounds may be infinite.
        needs_check = tensor_type(tensor.type).floats is not None and not tensor.name.endswith(("_min", "_max"))
        for start in range(0, tensor.nbytes, step):
            data = stream.read(count := min(step, tensor.nbytes - start))
            if len(data) < count:
                raise ConversionError(f"The output ends inside {tensor.name}. Check the free disk space.")
            if needs_check and not is_finite(data, tensor.type, header.byte_order):
                faulty.append(tensor)
                needs_check = False
    stream.read(-stream.position % header.metadata.get("general.alignment", 32))
    if strict and stream.read(1):
        raise ConversionError("The output is longer than its header says. Report this with --verbose.")
    return tuple(faulty)


def scan(path: Path, chunks: Iterable[memoryview] | None = None) -> Scan:
    """Return a GGUF file's size, its sha256, and the tensors that contain a NaN or an Inf.

    For a file that is still being written, `chunks` yields its bytes as they become final.
    """
    digest = hashlib.sha256()

    def read_and_hash() -> Iterator[memoryview]:
        for piece in chunks or read_chunks(path):
            digest.update(piece)
            yield piece

    faulty = not_finite(pieces := read_and_hash(), strict=False)
    for _ in pieces:
        pass
    return Scan(path.stat().st_size, digest.hexdigest(), faulty)
