"""Assembles GGUF headers from the bytes of other headers' entries, so that no value is encoded again."""

import io
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from portkit.gguf_file.header import GgufTensor, Header, parse_header, shard_names
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.types import tensor_type

VERSION, ALIGNMENT = 3, 32
SHARD_BYTES = 160  # at most, that a shard adds to a model's size
Entries = Mapping[str, bytes]  # by key: the key, its type and its value, as a file stores them


def parse(header: bytes) -> Header:
    return parse_header(io.BytesIO(header).read, "The planned file")


def entries_of(header: bytes) -> dict[str, bytes]:
    return {key: header[slice(*span)] for key, span in parse(header).spans.items()}


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(data := text.encode(errors="surrogateescape"))) + data


def assemble(entries: Entries, tensors: Sequence[GgufTensor]) -> bytes:
    """Return a padded header, in which the tensors follow one another at the default alignment."""
    values = [entry for key, entry in entries.items() if key != "general.alignment"]
    parts, offset = [b"GGUF", struct.pack("<IQQ", VERSION, len(tensors), len(values)), *values], 0
    for each in tensors:
        rank, kind = len(each.shape), tensor_type(each.type).number
        parts += [_text(each.name), struct.pack(f"<I{rank}QIQ", rank, *each.shape[::-1], kind, offset)]
        offset += each.nbytes + -each.nbytes % ALIGNMENT
    return (header := b"".join(parts)) + bytes(-len(header) % ALIGNMENT)


def assemble_shards(entries: Entries, shards: Sequence[Sequence[GgufTensor]]) -> list[bytes]:
    """Return the header of each shard. The first has the metadata."""

    def numbering(number: int) -> Entries:
        values = {"no": ("IH", 2, number), "count": ("IH", 2, len(shards))}  # each with its GGUF type
        values["tensors.count"] = ("Ii", 5, sum(map(len, shards)))
        return {key: _text(f"split.{key}") + struct.pack(f"<{code}", *rest) for key, (code, *rest) in values.items()}

    if len(shards) == 1:
        return [assemble(entries, shards[0])]
    return [assemble({**({} if i else entries), **numbering(i)}, tensors) for i, tensors in enumerate(shards)]


def write_headers(headers: Iterable[bytes], paths: Iterable[Path]) -> None:
    """Create files of their full size, whose tensors are zeros that take no room on the disk."""
    for header, path in zip(headers, paths, strict=True):
        with path.open("wb") as file:
            file.write(header)
            file.truncate(parse(header).padded_end)


def without_weights(headers: Sequence[bytes], folder: Path) -> GgufModel:
    """Return a model with these headers, which llama.cpp can load as long as it reads no weight."""
    write_headers(headers, paths := [folder / name for name in shard_names("planned.gguf", len(headers))])
    return GgufModel.read(paths[0])
