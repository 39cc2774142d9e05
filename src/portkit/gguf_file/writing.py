"""Writes a GGUF's header with gguf-py's own writer."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from portkit.gguf_file.header import GgufTensor, Header
from portkit.gguf_file.types import tensor_type
from portkit.upstream import gguf_py


def tensor_bytes(shape: tuple[int, ...], kind: str) -> int:
    return math.prod(shape) // tensor_type(kind).block * tensor_type(kind).block_bytes


def write_header(
    path: Path, like: Header, tensors: Iterable[GgufTensor], changes: Mapping[str, Any] = {}
) -> dict[str, int]:
    """Write a header with the metadata of `like`, unsplit and with `changes`. Return where each tensor's data goes."""
    import numpy as np

    gguf = gguf_py.module("gguf_writer")  # not the converter's copy, whose writer is hooked while it runs

    def encode(value: Any) -> Any:  # a token may not be UTF-8
        if isinstance(value, list):
            return list(map(encode, value)) if value and isinstance(value[0], (str, list)) else value
        return value.encode(errors="surrogateescape") if isinstance(value, str) else value

    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    writer.data_alignment = alignment = like.metadata.get("general.alignment", 32)
    for key, value in {**like.metadata, **changes}.items():
        kind, item_kind = like.value_types[key]
        if not key.startswith("split.") and value != []:  # the writer takes no empty array, and llama.cpp needs none
            writer.add_key_value(
                key,
                encode(value),
                gguf.GGUFValueType(kind),
                None if item_kind is None else gguf.GGUFValueType(item_kind),
            )
    offsets, end = {}, 0
    for each in tensors:
        size = tensor_bytes(each.shape, each.type)
        writer.add_tensor_info(
            each.name, each.shape, np.dtype("f4"), size, gguf.GGMLQuantizationType(tensor_type(each.type).number)
        )
        offsets[each.name], end = end, end + size + -size % alignment
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    start = writer.fout[0].tell() + -writer.fout[0].tell() % alignment
    writer.fout[0].truncate(start + end)
    writer.close()
    return {name: start + offset for name, offset in offsets.items()}
