"""Upstream is slow: it upcasts whole tensors to f32, quantizes on one thread, and packs tokens one at a time.

It still decides every name, shape and type. Only the code that produces the bytes is replaced.
"""

import struct
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from portkit.patching import Original, Ours, Patch, always, stand_aside

BLOCKS = {"F32": 1, "F16": 1, "BF16": 1, "Q8_0": 32}
LONG = 100  # the shortest array that is packed in one step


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
        # Any later operation on the result, such as a byte swap, makes a new tensor without this override.
        result.tofile = lambda file: streaming.write(pieces.of(data), encoder(qtype, original), file)
    else:
        stand_aside()
    return result


def pack_at_once(original: Original, writer: Any, val: Any, *args: Any, **kwargs: Any) -> Any:
    """Serialize a long metadata array in one step.

    Upstream packs the first item alone. If those bytes end with our encoding of it, ours is used for all items.
    """
    typed_by_items = len(args) <= 2 and kwargs.get("sub_type") is None
    if isinstance(val, list) and len(val) >= LONG and typed_by_items and (whole := count_and_items(val)):
        upstream_bytes, our_bytes = original(val[:1], *args, **kwargs), count_and_items(val[:1])
        if upstream_bytes.endswith(our_bytes):
            return upstream_bytes.removesuffix(our_bytes) + whole
    stand_aside()
    return original(val, *args, **kwargs)


def count_and_items(items: list[Any]) -> bytes:
    """Return the count and items as little-endian bytes, or nothing unless all are strings, floats or int32s."""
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
