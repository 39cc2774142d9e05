"""Compares a tensor's rows with the lossless ones, allowing for the error that its type can cause.

A block's error is its RMS error divided by the size of its largest values, since a quantizer's step is a fixed share
of those. A row's error is the mean over its blocks, so that one large value can't hide the rest of the row.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from portkit.gguf_file.types import TensorType, tensor_type
from portkit.quantization.compiler import load_kernels
from portkit.quantization.quantizers import SIZE, address, widest_vectors

GROUP = 32  # values that share a scale, in most types
UNRELATED = 0.2  # below this cosine similarity, no quantization can explain the difference between two rows
BLOCK_SLACK = 3  # one block may be this much worse than a row
COLUMN_SLACK, COLUMN_ROWS = 1.5, 16  # an imatrix favours some columns, and a column's mean needs enough rows


@dataclass
class RowErrors:
    kind: str
    guided: bool  # whether it was quantized with an imatrix
    count: int = 0
    wrong: int = 0
    first_wrong: list[int] = field(default_factory=list)
    worst: float = 0  # as a multiple of what is allowed
    slopes: float = 0  # the sum of each row's least-squares scale relative to the lossless row
    measured: int = 0  # rows in that sum
    columns: Any = 0  # each column group's summed error, as a multiple of what is allowed

    def add(self, actual: Any, expected: Any, expected_type: str = "F32") -> Any:
        """Compare the next rows with their lossless values, stored as `expected_type`. Return which are wrong."""
        if tensor_type(self.kind).block == 1 and np.array_equal(actual, expected, equal_nan=True):
            self.count += len(actual)
            return np.arange(0)
        kind = _narrowest_type(actual) if self.kind in ("F32", "F16") else self.kind
        allowed = tensor_type(kind).allowed_error(self.guided) + tensor_type(expected_type).allowed_error() or 1e-30
        with np.errstate(all="ignore"):
            squares, largest, (xy, xx, yy) = _sums(actual, expected)
            errors = _relative_errors(squares, largest, tensor_type(self.kind))
            groups, blocks = (np.fmin(each / allowed, np.inf) for each in errors)  # a NaN becomes infinite
            rows = blocks.mean(-1)
            unrelated = (rows > 0.3) & (xy <= UNRELATED * np.sqrt(xx) * np.sqrt(yy))
            wrong = (rows > 1) | (blocks.max(-1) > BLOCK_SLACK) | unrelated
            clear = xx > expected.shape[1] * (20 * tensor_type(self.kind).least_error) ** 2
            slopes = float((xy / xx)[clear].sum())
        first_wrong, worst = np.flatnonzero(wrong)[:3].tolist(), float(rows.max())
        counts = len(actual), int(wrong.sum())
        self.extend(
            RowErrors(self.kind, self.guided, *counts, first_wrong, worst, slopes, int(clear.sum()), groups.sum(0))
        )
        return np.flatnonzero(wrong)

    def extend(self, later: "RowErrors") -> None:
        """Add the results for the rows that follow."""
        self.first_wrong = [*self.first_wrong, *(self.count + row for row in later.first_wrong)][:3]
        self.count, self.wrong = self.count + later.count, self.wrong + later.wrong
        self.slopes, self.measured = self.slopes + later.slopes, self.measured + later.measured
        self.worst, self.columns = max(self.worst, later.worst), self.columns + later.columns

    @property
    def fault(self) -> str | None:
        if self.wrong:
            rows = ", ".join(map(str, self.first_wrong))
            more = f" and {self.wrong - len(self.first_wrong):,} more" if self.wrong > len(self.first_wrong) else ""
            return f"row{'s' * (self.wrong > 1)} {rows}{more} of {self.count:,}"
        if self.count >= COLUMN_ROWS and np.max(self.columns) > COLUMN_SLACK * self.count:
            return f"the columns from {GROUP * int(np.argmax(self.columns > COLUMN_SLACK * self.count))}"
        if self.measured >= COLUMN_ROWS and abs((slope := self.slopes / self.measured) - 1) > self.slope_tolerance:
            return f"its values are {slope:.2f} times the source's"
        return None

    @property
    def slope_tolerance(self) -> float:
        """How far the tensor's overall scale may be from 1.

        Noise averages out over a tensor, and a wrong scale doesn't. Coarse types do shrink their values.
        """
        error = max(tensor_type(self.kind).allowed_error(), tensor_type("BF16").allowed_error())
        return 0.9 if tensor_type(self.kind).shrinks else min(error * (1 + self.guided / 4), 0.42)


def _narrowest_type(values: Any) -> str:
    """Return the narrowest float type that holds the values, since they may carry a 16-bit file's rounding."""
    if not (values.view(np.uint32) & 0xFFFF).any():
        return "BF16"
    with np.errstate(all="ignore"):
        return "F16" if np.array_equal(values.astype(np.float16), values) else "F32"


def _sums(actual: Any, expected: Any) -> tuple[Any, Any, Any]:
    """Return each group's mean squared error and largest expected value, and each row's three dot products."""
    count, width = expected.shape
    if not width % GROUP and (kernels := load_kernels("compare", *widest_vectors())):
        actual, expected = (np.ascontiguousarray(each, np.float32) for each in (actual, expected))
        (squares, largest), dots = np.empty((2, count, width // GROUP), np.float32), np.zeros((3, count), np.float32)
        given, results = (
            [address(each) for each in arrays] for arrays in ((actual, expected), (squares, largest, dots))
        )
        kernels.row_sums(*given, SIZE(count), SIZE(width), *results)
        return squares, largest, dots
    group = width if width % GROUP else GROUP
    gaps = (actual - expected).reshape(count, -1, group)
    pairs = ((expected, actual), (expected, expected), (actual, actual))
    return (
        np.einsum("rgv,rgv->rg", gaps, gaps) / group,
        np.abs(expected).reshape(count, -1, group).max(-1),
        [np.einsum("rv,rv->r", *pair) for pair in pairs],
    )


def _relative_errors(squares: Any, largest: Any, kind: TensorType) -> tuple[Any, Any]:
    """Return the relative error of each group and of each block, row by row."""
    count, groups = len(squares), max(1, kind.block // GROUP)
    squares, largest = (each.reshape(count, -1, groups) for each in (squares, largest))  # rows, blocks, groups
    size = np.sqrt(np.einsum("rbg,rbg->rb", largest, largest)[..., None] / groups) + 1e-30

    def relative(squares: Any) -> Any:
        return np.maximum(np.sqrt(squares) - kind.least_error, 0) / size

    return relative(squares).reshape(count, -1), relative(np.einsum("rbg->rb", squares)[..., None] / groups)[..., 0]
