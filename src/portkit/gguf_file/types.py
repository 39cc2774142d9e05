"""The one table of what each tensor type is."""

from dataclasses import dataclass
from functools import cache

# (name, values a block, bytes a block) of the types that the pin has and the gguf package lacks or has wrong.
NEWER = {
    9: ("Q8_1", 32, 36),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}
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
LARGEST = {"F16": 65504.0, "Q8_0": 127 * 65504.0, "TQ1_0": 65504.0, "TQ2_0": 65504.0, "BF16": 3.39e38}


@dataclass(frozen=True)
class TensorType:
    number: int
    name: str
    block: int  # values
    block_bytes: int


@cache
def _table() -> dict[int | str, TensorType]:
    from gguf import GGML_QUANT_SIZES

    known = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | NEWER
    return {key: TensorType(number, *facts) for number, facts in known.items() for key in (number, facts[0])}


def tensor_type(key: int | str) -> TensorType:
    """By ggml's number or name. A type that is newer than the pin takes no bytes, so its values are never read."""
    return _table().get(key) or TensorType(-1, key if isinstance(key, str) else f"type {key}", 1, 0)
