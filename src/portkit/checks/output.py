"""Hashes a GGUF and checks its values in one pass, keeping pace with the process that is writing it."""

import hashlib
import io
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.errors import ConversionError, InputError
from portkit.gguf_file import GgufTensor, parse_header, tensor_types

PIECE = 2**20
# By type: the integer type to view a block as, which of its items are floats, and their exponent bits.
EXPONENTS = {
    "F32": ("u4", slice(None), 0x7F800000),
    "F16": ("u2", slice(None), 0x7C00),
    "BF16": ("u2", slice(None), 0x7F80),
    "F8_E4M3": ("u1", slice(None), 0x7F),
    "Q8_0": ("u2", slice(0, 1), 0x7C00),
    "TQ1_0": ("u2", slice(-1, None), 0x7C00),
    "TQ2_0": ("u2", slice(-1, None), 0x7C00),
    "NVFP4": ("u1", slice(0, 4), 0x7F),
}


@dataclass(frozen=True)
class Scan:
    size: int
    sha256: str
    not_finite: tuple[GgufTensor, ...]


class _Growing(io.RawIOBase):
    """Reads a file that is only ever appended to, waiting at its end until the writer is done."""

    def __init__(self, file: io.FileIO, done: threading.Event, advance: Callable[[int], None]) -> None:
        self.file, self.done, self.advance, self.digest = file, done, advance, hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            finished = self.done.is_set()
            if (count := self.file.readinto(buffer)) or finished:
                self.digest.update(memoryview(buffer)[:count])
                self.advance(count or 0)
                return count or 0
            time.sleep(0.005)


def is_finite(data: bytes, kind: str, byte_order: str = "<") -> bool:
    import numpy as np

    item, floats, exponent = EXPONENTS[kind]
    values = np.frombuffer(data, (byte_order if kind in ("F32", "F16") else "<") + item)
    if floats != slice(None):
        values = values.reshape(-1, _block_bytes(kind) // values.itemsize)[:, floats]
    return not values.size or bool((values & exponent).max() != exponent)


def _block_bytes(kind: str) -> int:
    return next((block_bytes for name, _, block_bytes in tensor_types().values() if name == kind), 1)


def scan(path: Path, done: threading.Event | None = None, advance: Callable[[int], None] = lambda _: None) -> Scan:
    """`done` is set when the file's writer has finished. Without it, the file is complete already."""
    if done is None:
        (done := threading.Event()).set()
    with io.FileIO(path) as file:
        growing = _Growing(file, done, advance)
        stream = io.BufferedReader(growing, 2**16)
        try:
            header = parse_header(stream.read, "The output")
        except InputError as error:
            raise ConversionError(str(error)) from error
        position, faulty = header.length, []
        for tensor in sorted(header.tensors, key=lambda tensor: tensor.offset):
            position += len(stream.read(tensor.offset - position))
            step = PIECE // _block_bytes(tensor.type) * _block_bytes(tensor.type)
            checked = tensor.type in EXPONENTS and not tensor.name.endswith(("_min", "_max"))  # clamps may be infinite
            for start in range(0, tensor.nbytes, step):
                data = stream.read(count := min(step, tensor.nbytes - start))
                if len(data) < count:
                    raise ConversionError(f"The output ends inside {tensor.name}. Check the free disk space.")
                if checked and not is_finite(data, tensor.type, header.byte_order):
                    faulty.append(tensor)
                    checked = False
            position += tensor.nbytes
        stream.read(-position % header.metadata.get("general.alignment", 32))
        while done.is_set() and stream.read(PIECE):
            pass
        return Scan(file.tell(), growing.digest.hexdigest(), tuple(faulty))
