"""Reads an imatrix in llama.cpp's GGUF or legacy format, writes one, and makes the copy that the quantizer gets."""

import io
import re
import shutil
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from portkit.errors import InputError
from portkit.gguf_file.header import Header, read_header
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.writing import write_header
from portkit.upstream import gguf_py

DATASETS, DRAFT_LAYERS = "imatrix.datasets", "imatrix.n_layer_nextn"
UNREACHED = "imatrix.unreached_experts"  # portkit's own key: a layer and an expert in turn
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
        return cls(path, tensors, spans, header.metadata.get(DRAFT_LAYERS, 0), datasets, header)

    def has_layer(self, layer: int) -> bool:
        return any(name.startswith(f"blk.{layer}.") for name in self.tensors)

    def for_quantizer(self, copy: Path) -> Path:
        """Write the copy that the quantizer gets: without paths, and without blocks of zeros."""
        _fill_zeros(self.copy_without_paths(copy))
        return copy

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


def write_imatrix(
    path: Path, sums: Mapping[str, Any], chunks: int, length: int, draft_layers: int, unreached: list[tuple[int, int]]
) -> None:
    """Write an imatrix as llama-imatrix does. Each tensor has a row for each matrix: its sums, and then its count."""
    writer = gguf_py.module("gguf_writer").GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.add_string("general.type", "imatrix")
    writer.add_array(DATASETS, [TEXT_NAME])
    writer.add_uint32("imatrix.chunk_count", chunks)
    writer.add_uint32("imatrix.chunk_size", length)
    if draft_layers:
        writer.add_uint32(DRAFT_LAYERS, draft_layers)
    writer.add_array(UNREACHED, [number for pair in unreached for number in pair])
    for name in sorted(sums):
        writer.add_tensor(f"{name}.in_sum2", sums[name][:, :-1].copy())
        writer.add_tensor(f"{name}.counts", sums[name][:, -1:].copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def unreached_experts(path: Path) -> dict[str, list[int]]:
    """Return, for each layer, the experts that no calibration token was routed to."""
    model = GgufModel.read(path)
    numbers = model.header.metadata.get(UNREACHED, [])
    idle = set(zip(numbers[::2], numbers[1::2], strict=True))
    for name in model.tensors:
        if match := re.fullmatch(r"blk\.(\d+)\..*exps.*\.counts", name):
            counts = memoryview(b"".join(model.pieces(name))).cast("f")
            idle.update((int(match[1]), expert) for expert, count in enumerate(counts) if not count)
    return {f"blk.{layer}": [each for _, each in pairs] for layer, pairs in groupby(sorted(idle), lambda each: each[0])}


def _fill_zeros(path: Path) -> None:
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
