"""Upstream widens each whole tensor to f32, quantizes it on one thread, and packs a vocabulary value by value.

It still decides every name, shape and type. Only the making of the bytes is replaced.
"""

import struct
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from portkit.patching import Original, Ours, Patch, always, stand_aside

BLOCKS = {"F32": 1, "F16": 1, "BF16": 1, "Q8_0": 32}
LONG = 100  # items in an array


@cache
def encoder(qtype: Any, quantize: Original) -> Any:
    from portkit.patching import streaming

    return streaming.encoder(qtype, quantize)


def stream_when_written(original: Original, data: Any, qtype: Any) -> Any:
    from portkit.patching import streaming

    result = original(data, qtype)
    if (
        streaming.is_lazy(result)
        and qtype.name in BLOCKS
        and data.dtype.name in ("float32", "float16")
        and sys.byteorder == "little"
    ):
        pieces = streaming.Pieces(BLOCKS[qtype.name])
        # Whatever upstream still does to the result, such as swapping its bytes, makes a new tensor without this.
        result.tofile = lambda file: streaming.write(pieces.of(data), encoder(qtype, original), file)
    else:
        stand_aside()
    return result


def pack_at_once(original: Original, writer: Any, val: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream packs an array of the first item alone. If it ends as ours does, the rest follows in the same form."""
    typed_by_items = len(args) <= 2 and kwargs.get("sub_type") is None
    if isinstance(val, list) and len(val) >= LONG and typed_by_items and (whole := count_and_items(val)):
        theirs, ours = original(val[:1], *args, **kwargs), count_and_items(val[:1])
        if theirs.endswith(ours):
            return theirs.removesuffix(ours) + whole
    stand_aside()
    return original(val, *args, **kwargs)


def count_and_items(items: list[Any]) -> bytes:
    """Little-endian. Empty unless the items are all texts, all floats or all 32-bit integers."""
    kinds, count = set(map(type, items)), struct.pack("<Q", len(items))
    if kinds <= {str, bytes}:
        texts = (item.encode() if isinstance(item, str) else item for item in items)
        return count + b"".join([struct.pack("<Q", len(text)) + text for text in texts])
    with suppress(struct.error):
        if kinds == {float}:
            return count + struct.pack(f"<{len(items)}f", *items)
        if all(issubclass(kind, int) and kind is not bool for kind in kinds):
            return count + struct.pack(f"<{len(items)}i", *items)
    return b""


PATCH = Patch(
    status=Ours(),
    applies=always,
    hooks={"gguf.quants.quantize": stream_when_written, "gguf.GGUFWriter._pack_val": pack_at_once},
)
