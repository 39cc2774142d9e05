"""Estimates the size of a model's tensors in an output type, before llama.cpp has chosen each one's type."""

import math
import re
from collections.abc import Mapping

from portkit.gguf_file.types import tensor_type

SIZE_MARGIN = 1.05  # an estimate times this is enough disk
K_BLOCK = 256  # values in a K-quant's block. A row that doesn't fill its blocks falls back to a wider type.


def estimate_size(shapes: Mapping[str, tuple[int, ...]], outtype: str, head: str | None) -> int:
    """Return the bytes that tensors of these shapes take. `head` names the output head, which a mix keeps wider."""

    def bits(name: str, shape: tuple[int, ...]) -> float:
        if len(shape) < 2:
            return 32
        if outtype in ("f32", "f16", "bf16", "q8_0"):
            return tensor_type(outtype.upper()).bits
        digit = 6 if name == head else int(match[0]) if (match := re.search(r"\d", outtype)) else 8
        if shape[-1] % K_BLOCK:
            return min(8.5, max(4.5, 1.6 * digit))
        return digit + (0.57 if digit == 6 or outtype.startswith("iq") else 0.9)

    return int(sum(math.prod(shape) * bits(name, shape) for name, shape in shapes.items()) / 8)
