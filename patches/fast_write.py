"""Upstream widens each whole tensor to f32 and quantizes it on one thread.

It still decides every name, shape and type. Only the writing of each tensor's bytes is replaced.
"""

import sys
from functools import cache
from typing import Any

from portkit.patching import Original, Ours, Patch, always, stand_aside

BLOCKS = {"F32": 1, "F16": 1, "BF16": 1, "Q8_0": 32}


@cache
def encoder(qtype: Any, quantize: Original) -> Any:
    from portkit.fast import kernels

    return kernels.encoder(qtype, quantize)


def stream_when_written(original: Original, data: Any, qtype: Any) -> Any:
    from portkit.fast import graph, stream

    result = original(data, qtype)
    if (
        graph.is_lazy(result)
        and qtype.name in BLOCKS
        and data.dtype.name in ("float32", "float16")
        and sys.byteorder == "little"
    ):
        pieces = graph.Pieces(BLOCKS[qtype.name])
        # Whatever upstream still does to the result, such as swapping its bytes, makes a new tensor without this.
        result.tofile = lambda file: stream.write(pieces.of(data), encoder(qtype, original), file)
    else:
        stand_aside()
    return result


PATCH = Patch(status=Ours(), applies=always, hooks={"gguf.quants.quantize": stream_when_written})
