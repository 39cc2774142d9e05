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
    **dict.fromkeys(
        "Q8_0 Q5_0 Q4_0 Q2_0 Q1_0 IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_S".split(),  # noqa: SIM905
        ("u2", slice(0, 1), 0x7C00),
    ),
    **dict.fromkeys(("Q5_1", "Q4_1", "Q5_K", "Q4_K"), ("u2", slice(0, 2), 0x7C00)),
    **dict.fromkeys(("Q6_K", "Q3_K", "TQ1_0", "TQ2_0"), ("u2", slice(-1, None), 0x7C00)),
    "Q2_K": ("u2", slice(-2, None), 0x7C00),
    "IQ1_M": ("u2", slice(-1, None), 0x7000),  # its scale is scattered, and this word has the exponent's top bits
    "NVFP4": ("u1", slice(0, 4), 0x7F),
}
LARGEST = {"F16": 65504.0, "Q8_0": 127 * 65504.0, "TQ1_0": 65504.0, "TQ2_0": 65504.0, "BF16": 3.39e38}
PLAIN = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1"}  # for numpy
# The most error that a right row has, in verification/rows.py's measure: without an importance matrix, and with any.
# Each lies a third or more above the worst that ggml's quantizers gave on real weights. docs/verify.md has more.
ERRORS = {
    "F64": (1e-5, 1e-5), "F32": (1e-5, 1e-5), "F16": (5e-4, 5e-4), "BF16": (4e-3, 4e-3), "F8_E4M3": (0.07, 0.07),
    "Q8_0": (0.005, 0.005), "Q6_K": (0.016, 0.07),
    "Q5_K": (0.035, 0.13), "Q5_1": (0.033, 0.08), "Q5_0": (0.035, 0.09),
    "Q4_K": (0.065, 0.19), "Q4_1": (0.065, 0.15), "Q4_0": (0.07, 0.16),
    "IQ4_NL": (0.075, 0.15), "IQ4_XS": (0.075, 0.15), "MXFP4": (0.16, 0.16), "NVFP4": (0.12, 0.12),
    "Q3_K": (0.12, 0.21), "IQ3_S": (0.17, 0.27), "IQ3_XXS": (0.23, 0.45),
    "Q2_K": (0.2, 0.33), "IQ2_S": (0.24, 0.45), "IQ2_XS": (0.33, 0.5), "IQ2_XXS": (0.42, 0.6), "Q2_0": (0.55, 0.55),
    "IQ1_M": (0.42, 0.8), "IQ1_S": (0.55, 1.0), "Q1_0": (0.45, 0.45), "TQ1_0": (0.8, 0.8), "TQ2_0": (0.8, 0.8),
}  # fmt: skip


@dataclass(frozen=True)
class TensorType:
    number: int
    name: str
    block: int  # values
    block_bytes: int

    @property
    def least_error(self) -> float:
        """However small the values: half the step of the smallest scale, times the integers stored beside it."""
        if self.name in ("F8_E4M3", "NVFP4"):  # their smallest step is an E4M3's
            return 2.0**-10 * (6 if self.block > 1 else 1)
        return 2.0**-25 * (4096 if self.block > 32 else 128 if self.block > 1 else 1)


@cache
def _table() -> dict[int | str, TensorType]:
    from gguf import GGML_QUANT_SIZES

    known = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | NEWER
    return {key: TensorType(number, *facts) for number, facts in known.items() for key in (number, facts[0])}


def tensor_type(key: int | str) -> TensorType:
    """By ggml's number or name. A type that is newer than the pin takes no bytes, so its values are never read."""
    return _table().get(key) or TensorType(-1, key if isinstance(key, str) else f"type {key}", 1, 0)


def is_integer(name: str) -> bool:
    return name in PLAIN and name.startswith("I")


def bits(name: str) -> float:
    """For each value."""
    return 8 * tensor_type(name).block_bytes / tensor_type(name).block
