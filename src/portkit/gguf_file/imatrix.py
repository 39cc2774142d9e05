"""Reads an imatrix in llama.cpp's GGUF or legacy format, and makes the copy of it that the quantizer gets."""

import io
import re
import shutil
import struct
from dataclasses import dataclass
from pathlib import Path

from portkit.errors import InputError
from portkit.gguf_file.header import Header, read_header
from portkit.gguf_file.writing import write_header

DATASETS = "imatrix.datasets"
TEXT_NAME = "calibration.txt"  # replaces the calibration text's path in every imatrix that portkit passes on
BLOCK = 16  # the fewest weights that share a scale
LEAST = 1e-20  # an importance below this underflows in ggml's sums, and counts as zero
NEUTRAL_NAME = re.compile(r"(calibration|text)(\.txt)?")


@dataclass(frozen=True)
class ImatrixFile:
    path: Path
    tensors: frozenset[str]  # the names of the model's tensors that it has values for
    spans: list[tuple[int, int]]  # the offset and the count of each tensor's float32 values
    draft_layers: int
    datasets: list[str]  # llama-imatrix records the path of each text
    header: Header | None = None  # None in the legacy format
    paths_start: int = 0  # in the legacy format, the offset of the text's path, which ends the file

    @classmethod
    def read(cls, path: Path) -> "ImatrixFile":
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                return _read_legacy(path)
        header = read_header(path)
        tensors = frozenset(each.name.removesuffix(".counts") for each in header.tensors if ".counts" in each.name)
        if not tensors or not isinstance(datasets := header.metadata.get(DATASETS), list):
            raise _not_an_imatrix(path)
        sums = (each for each in header.tensors if each.name.endswith(".in_sum2") and each.type == "F32")
        spans = [(each.offset, each.nbytes // 4) for each in sums]
        return cls(path, tensors, spans, header.metadata.get("imatrix.n_layer_nextn", 0), datasets, header)

    def has_layer(self, layer: int) -> bool:
        return any(name.startswith(f"blk.{layer}.") for name in self.tensors)

    def copy_without_paths(self, copy: Path) -> Path:
        """Write a copy with TEXT_NAME as its text's path, since llama-quantize puts that path into the model."""
        if all(NEUTRAL_NAME.fullmatch(str(name)) for name in self.datasets):
            return Path(shutil.copyfile(self.path, copy))
        with self.path.open("rb") as source:
            if self.header:
                offsets = write_header(copy, self.header, self.header.tensors, {DATASETS: [TEXT_NAME]})
                with copy.open("r+b") as target:
                    for tensor in self.header.tensors:
                        source.seek(tensor.offset)
                        target.seek(offsets[tensor.name])
                        target.write(source.read(tensor.nbytes))
            else:
                copy.write_bytes(source.read(self.paths_start) + struct.pack("<i", len(TEXT_NAME)) + TEXT_NAME.encode())
        return copy


def fill_zeros(path: Path) -> None:
    """Give a tensor's mean importance to the zeros of each block that is mostly zeros, in place.

    ggml fits a block's scale to the weights that matter, and writes the block as zeros if none does.
    """
    import numpy as np

    with path.open("r+b") as file:
        for offset, count in ImatrixFile.read(path).spans:
            file.seek(offset)
            blocks = np.frombuffer(file.read(4 * (count - count % BLOCK)), "<f4").reshape(-1, BLOCK)
            if (unknown := (zeros := blocks < LEAST) & (zeros.sum(1, keepdims=True) >= BLOCK // 2)).any():
                file.seek(offset)
                mean = 1 if zeros.all() else blocks[~zeros].mean(dtype=np.float64)
                file.write(np.where(unknown, mean, blocks).astype("<f4").tobytes())


def _not_an_imatrix(path: Path) -> InputError:
    return InputError(f"{path.name} is not an imatrix, or is damaged. Make one with `portkit imatrix`.")


def _read_legacy(path: Path) -> ImatrixFile:
    """Read the format from before GGUF: a count, each entry's name and values, and perhaps the text's path."""
    size, tensors, spans = path.stat().st_size, set[str](), []
    with path.open("rb") as file:

        def number() -> int:
            if len(data := file.read(4)) < 4 or (value := int.from_bytes(data, "little")) >= 2**31:
                raise _not_an_imatrix(path)
            return value

        def text() -> str:
            return file.read(min(number(), size)).decode(errors="replace")

        for _ in range(number()):
            tensors.add(name := text())
            _, count = number(), number()
            spans.append((file.tell(), count))
            if not name or file.seek(4 * count, io.SEEK_CUR) > size:
                raise _not_an_imatrix(path)
        if not tensors:
            raise _not_an_imatrix(path)
        start = file.seek(4, io.SEEK_CUR)  # past the number of chunks
        return ImatrixFile(path, frozenset(tensors), spans, 0, [text()] if start + 4 < size else [], None, start)
