"""Reads a GGUF's header from a stream.

gguf-py's reader needs the whole file, and takes seconds to parse a vocabulary. This one can also parse a file while it
is being written.
"""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from portkit.errors import InputError, format_size
from portkit.gguf_file.types import tensor_type

SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
MAX_HEADER = 2**28  # bytes
MAX_ENTRIES, MAX_ITEMS = 10**6, 10**7  # keys, tensors or inner arrays; and the items of an array
SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
T = TypeVar("T")
Read = Callable[[int], bytes | memoryview]


@dataclass(frozen=True)
class GgufTensor:
    name: str
    type: str
    shape: tuple[int, ...]  # in torch's order
    offset: int  # from the start of the file
    nbytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: tuple[GgufTensor, ...]
    length: int
    byte_order: str
    value_types: dict[str, tuple[int, int | None]]  # each key's GGUF type id, and for an array, its items' type id
    spans: dict[str, tuple[int, int]]  # where each key starts and its value ends

    @property
    def end(self) -> int:
        return max((tensor.offset + tensor.nbytes for tensor in self.tensors), default=self.length)

    @property
    def padded_end(self) -> int:
        """The size of the whole file."""
        return self.end + -self.end % int(self.metadata.get("general.alignment", 32))

    @property
    def layers(self) -> int:
        """The number of layers, not counting the draft (NextN) layers."""
        return self.count("block_count") - self.count("nextn_predict_layers")

    def count(self, key: str) -> int:
        """Return a setting that is a whole number, or 0."""
        return value if type(value := self.setting(key)) is int else 0

    def get(self, key: str, kind: type[T]) -> T | None:
        """Return a key's value if it has this type. In a file that someone else made, it may have any."""
        return value if type(value := self.metadata.get(key)) is kind else None

    def setting(self, key: str) -> Any:
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}")


class _Parser:
    def __init__(self, read: Read, name: str) -> None:
        self.read, self.name, self.position, self.order, self.nested = read, name, 0, "<", 0
        self.item_kind: int | None = None  # of the last array that was read

    def damaged(self) -> InputError:
        return InputError(f"{self.name} has a damaged GGUF header. Convert or download it again.")

    def take(self, count: int) -> bytes | memoryview:
        if self.position + count > MAX_HEADER:
            raise InputError(
                f"{self.name} has a damaged GGUF header, or one past the limit of {MAX_HEADER // 2**20} MiB. "
                "Convert or download it again."
            )
        if len(data := self.read(count)) < count:
            raise InputError(f"{self.name} is cut short inside its header. Convert or download it again.")
        self.position += count
        return data

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"{self.order}{count}{code}", data)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def string(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "surrogateescape")

    def strings(self, count: int) -> list[str]:
        """Read `count` strings in few reads. It can read ahead, as each remaining string has an 8-byte length."""
        strings, data, at, length_at = [], b"", 0, struct.Struct(f"{self.order}Q").unpack_from
        for remaining in range(count, 0, -1):
            if (buffered := len(data) - at) < 8:
                data, at = data[at:] + self.take(8 * remaining - buffered), 0
            length, at = length_at(data, at)[0], at + 8
            if (buffered := len(data) - at) < length:
                data, at = data[at:] + self.take(length - buffered + 8 * (remaining - 1)), 0
            strings.append(data[at : (at := at + length)].decode("utf-8", "surrogateescape"))
        return strings

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in SCALARS:
            return self.numbers(SCALARS[kind], 1)[0]
        if kind == STRING:
            return self.string()
        if kind != ARRAY or depth > 4:
            raise self.damaged()
        kind, count = self.number("I"), self.number("Q")
        self.item_kind = self.item_kind if depth else kind
        self.nested += count * (kind == ARRAY)
        if count > MAX_ITEMS or self.nested > MAX_ENTRIES:
            raise self.damaged()
        if kind in SCALARS:
            return list(self.numbers(SCALARS[kind], count))
        return self.strings(count) if kind == STRING else [self.value(kind, depth + 1) for _ in range(count)]


def parse_header(read: Read, name: str) -> Header:
    parser = _Parser(read, name)
    if parser.take(4) != b"GGUF":
        raise InputError(f"{name} is not a GGUF file. Check the path, or download it again.")
    if parser.number("I") > 0xFFFF:
        parser.order = ">"
    tensor_count, key_count = parser.numbers("Q", 2)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise parser.damaged()
    metadata, value_types, spans = {}, {}, {}
    for _ in range(key_count):
        start, key = parser.position, parser.string()
        if not key:  # as in a stretch of zeros
            raise parser.damaged()
        metadata[key], spans[key] = parser.value(kind := parser.number("I")), (start, parser.position)
        value_types[key] = (kind, parser.item_kind if kind == ARRAY else None)
    entries = []
    for _ in range(tensor_count):
        tensor, rank = parser.string(), parser.number("I")
        if rank > 8 or not tensor:
            raise parser.damaged()
        entries.append((tensor, parser.numbers("Q", rank)[::-1], parser.number("I"), parser.number("Q")))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise parser.damaged()
    start = -(-parser.position // alignment) * alignment
    tensors = []
    for tensor, shape, kind, offset in entries:
        stored = tensor_type(kind)
        nbytes = math.prod(shape) // stored.block * stored.block_bytes
        tensors.append(GgufTensor(tensor, stored.name, shape, start + offset, nbytes))
    return Header(metadata, tuple(tensors), parser.position, parser.order, value_types, spans)


def read_header(path: Path) -> Header:
    """Return a GGUF file's header, after checking that the file isn't truncated."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Convert or download it again.")
    with path.open("rb") as file:
        header = parse_header(file.read, path.name)
    if (actual := path.stat().st_size) < header.end:
        raise InputError(
            f"{path.name} is cut short: it lacks the last {format_size(header.end - actual)} of "
            f"{format_size(header.end)}. Convert or download it again."
        )
    return header


def shard_names(whole: str, count: int) -> list[str]:
    stem = whole.removesuffix(".gguf")
    return [f"{stem}-{i + 1:05}-of-{count:05}.gguf" for i in range(count)] if count > 1 else [whole]


def whole_name(name: str) -> str:
    """Return a shard's name without its numbers, and any other name as it is."""
    return SHARD.sub(r"\1.gguf", name)


def is_shard_of(name: str, whole: str) -> bool:
    return bool((match := SHARD.fullmatch(name)) and match[1] == whole.removesuffix(".gguf"))


def shards(path: Path) -> list[Path]:
    """Every file of the model that `path` belongs to, in order."""
    if not (match := SHARD.fullmatch(path.name)):
        return [path]
    count = int(match[3])
    return list(map(path.with_name, shard_names(f"{match[1]}.gguf", count))) if count > 1 else [path]
