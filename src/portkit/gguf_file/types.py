"""Holds every fact about each of ggml's tensor types, in one table."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple


class FloatFields(NamedTuple):
    """The positions of the floats in a block, so that NaN and Inf can be found without decoding it."""

    view: str  # the integer type to view a block as
    items: slice  # which of its items are floats
    exponent: int  # their exponent bits


@dataclass(frozen=True)
class TensorType:
    name: str
    # The largest error allowed in a row, as quantization/row_errors.py measures it: without an imatrix, and with one.
    # Each lies a third or more above the worst that ggml's quantizers gave on real weights. docs/verify.md has more.
    errors: tuple[float, float] | None = None
    floats: FloatFields | None = None
    numpy: str | None = None  # its dtype, if numpy reads it as it is
    largest: float = float("inf")  # the largest value that it can store
    fit: bool = False  # --fit chooses among these
    takes_gptq: bool = False  # quantization/grids.py describes it
    needs_imatrix: bool = False
    slow: bool = False  # ggml searches a codebook for it
    shrinks: bool = False  # it can lose most of a row's magnitude
    holds_source_levels: bool = False  # it can hold a 4-bit source's own values
    source_format: bool = False  # it holds a quantized source's own values, and expands to F32 without loss
    can_be_chosen: bool = True  # with --tensor-type
    # These come from the gguf package, except for the types that it lacks or has wrong.
    number: int = -1
    block: int = 1  # values per block
    block_bytes: int = 0

    @property
    def bits(self) -> float:
        """The number of bits per value."""
        return 8 * self.block_bytes / self.block

    @property
    def is_integer(self) -> bool:
        return bool(self.numpy and "i" in self.numpy)

    @property
    def is_lossless(self) -> bool:
        """Whether the converter uses this type only for values that it holds exactly."""
        return self.name in ("F32", "F64", "MXFP4") or self.is_integer or self.source_format

    @property
    def least_error(self) -> float:
        """The error floor for tiny values: half the smallest step of the scale, times the integers that it scales."""
        if self.source_format:  # their smallest step is an E4M3's
            return 2.0**-10 * (6 if self.block > 1 else 1)
        return 2.0**-25 * (4096 if self.block > 32 else 128 if self.block > 1 else 1)

    def allowed_error(self, with_imatrix: bool = False) -> float:
        return self.errors[with_imatrix] if self.errors else 0


ACTIVATION_BLOCKS = (32, 256)
HALF, LARGEST_HALF = 0x7C00, 65504.0
FIRST, FIRST_TWO = FloatFields("u2", slice(0, 1), HALF), FloatFields("u2", slice(0, 2), HALF)
LAST, LAST_TWO = FloatFields("u2", slice(-1, None), HALF), FloatFields("u2", slice(-2, None), HALF)
SCATTERED = FloatFields("u2", slice(-1, None), 0x7000)  # IQ1_M's last word has the top bits of its scale's exponent
TYPES = (
    TensorType("F64", (1e-5, 1e-5), numpy="<f8", can_be_chosen=False),
    TensorType("F32", (1e-5, 1e-5), FloatFields("u4", slice(None), 0x7F800000), numpy="<f4"),
    TensorType("F16", (5e-4, 5e-4), FloatFields("u2", slice(None), HALF), numpy="<f2", largest=LARGEST_HALF),
    TensorType("BF16", (4e-3, 4e-3), FloatFields("u2", slice(None), 0x7F80), largest=3.39e38),
    TensorType("F8_E4M3", (0.07, 0.07), FloatFields("u1", slice(None), 0x7F), source_format=True, can_be_chosen=False,
               number=43, block_bytes=1),
    TensorType("Q8_0", (0.005, 0.005), FIRST, fit=True, largest=127 * LARGEST_HALF),
    TensorType("Q8_1", number=9, block=32, block_bytes=36),
    TensorType("Q6_K", (0.016, 0.07), LAST, fit=True, takes_gptq=True),
    TensorType("Q5_K", (0.035, 0.13), FIRST_TWO, fit=True, takes_gptq=True),
    TensorType("Q5_1", (0.033, 0.08), FIRST_TWO, fit=True, takes_gptq=True),
    TensorType("Q5_0", (0.035, 0.09), FIRST, fit=True, takes_gptq=True),
    TensorType("Q4_K", (0.065, 0.19), FIRST_TWO, fit=True, takes_gptq=True),
    TensorType("Q4_1", (0.065, 0.15), FIRST_TWO, fit=True, takes_gptq=True, holds_source_levels=True),
    TensorType("Q4_0", (0.07, 0.16), FIRST, fit=True, takes_gptq=True, holds_source_levels=True),
    TensorType("IQ4_NL", (0.075, 0.15), FIRST, fit=True, takes_gptq=True),
    TensorType("IQ4_XS", (0.075, 0.15), FIRST, fit=True, takes_gptq=True),
    TensorType("MXFP4", (0.16, 0.16)),
    TensorType("NVFP4", (0.12, 0.12), FloatFields("u1", slice(0, 4), 0x7F), source_format=True,
               number=40, block=64, block_bytes=36),
    TensorType("Q3_K", (0.12, 0.21), LAST, fit=True, takes_gptq=True),
    TensorType("IQ3_S", (0.17, 0.27), FIRST, fit=True, slow=True),
    TensorType("Q2_K", (0.2, 0.33), LAST_TWO, fit=True, takes_gptq=True),
    TensorType("IQ3_XXS", (0.23, 0.45), FIRST, fit=True, needs_imatrix=True, slow=True),
    TensorType("IQ2_S", (0.24, 0.45), FIRST, fit=True, needs_imatrix=True, slow=True),
    TensorType("IQ2_XS", (0.33, 0.5), FIRST, fit=True, needs_imatrix=True, slow=True),
    TensorType("IQ2_XXS", (0.42, 0.6), FIRST, fit=True, needs_imatrix=True, slow=True),
    TensorType("Q2_0", (0.55, 0.55), FIRST, shrinks=True, number=42, block=64, block_bytes=18),
    TensorType("IQ1_M", (0.42, 0.8), SCATTERED, fit=True, needs_imatrix=True, slow=True, shrinks=True),
    TensorType("IQ1_S", (0.55, 1.0), FIRST, fit=True, needs_imatrix=True, slow=True, shrinks=True),
    TensorType("Q1_0", (0.45, 0.45), FIRST, shrinks=True, number=41, block=128, block_bytes=18),
    TensorType("TQ1_0", (0.8, 0.8), LAST, shrinks=True, largest=LARGEST_HALF),
    TensorType("TQ2_0", (0.8, 0.8), LAST, shrinks=True, largest=LARGEST_HALF),
    *(TensorType(f"I{8 * width}", numpy=f"<i{width}") for width in (1, 2, 4, 8)),
)  # fmt: skip


@cache
def known_types() -> tuple[TensorType, ...]:
    """Return the table's types with their sizes, and any other that the gguf package knows."""
    from gguf import GGML_QUANT_SIZES

    by_name = {each.name: each for each in TYPES}
    for kind, (block, block_bytes) in GGML_QUANT_SIZES.items():
        if (facts := by_name.get(kind.name, TensorType(kind.name))).number < 0:
            by_name[kind.name] = replace(facts, number=int(kind), block=block, block_bytes=block_bytes)
    return tuple(by_name.values())


@cache
def tensor_type(key: int | str) -> TensorType:
    """Return a type by ggml's number or name. One newer than the pin gets a size of 0, so its data is never read."""
    unknown = TensorType(key if isinstance(key, str) else f"type {key}")
    return next((each for each in known_types() if key in (each.number, each.name)), unknown)


def activation_block(kind: str) -> int:
    """Return how many inputs share a scale when ggml's CPU code rounds them to 8 bits, to multiply by this type."""
    return ACTIVATION_BLOCKS[tensor_type(kind).block == ACTIVATION_BLOCKS[1]]
