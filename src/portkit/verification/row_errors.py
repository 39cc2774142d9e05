"""Holds the rows of one tensor against the lossless ones, within the error that its type can cause.

A block's error is its root mean square, over the size of the block's largest values: a quantizer's step is a fixed
share of that. A row's error is the mean of its blocks', so that one large value can't hide the rest of the row.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from portkit.gguf_file.types import TensorType, tensor_type

GROUP = 32  # values that share a scale, in most types
UNRELATED = 0.2  # the cosine below which a row is no rounding of the other, however coarse
BLOCK_SLACK = 3  # one block may be this much worse than a row
COLUMN_SLACK, COLUMN_ROWS = 1.5, 16  # an importance matrix favours some columns, and a mean needs rows


@dataclass
class RowErrors:
    kind: str
    guided: bool  # by an importance matrix
    count: int = 0
    wrong: int = 0
    first_wrong: list[int] = field(default_factory=list)
    worst: float = 0  # as a multiple of what is allowed
    slopes: float = 0  # the sum of the rows' factors on the lossless ones
    measured: int = 0  # rows in that sum
    columns: Any = 0  # the sum of each group's errors, in that same unit

    def add(self, found: Any, wanted: Any, rounded: str = "F32") -> None:
        """`rounded` is the type in which the lossless values came."""
        if np.array_equal(found, wanted, equal_nan=True):
            self.count += len(found)
            return
        kind = _narrowest(found) if self.kind in ("F32", "F16") else self.kind
        allowed = tensor_type(kind).allowed_error(self.guided) + tensor_type(rounded).allowed_error() or 1e-30
        with np.errstate(all="ignore"):
            errors = _errors(found, wanted, tensor_type(self.kind))
            groups, blocks = (np.nan_to_num(each / allowed, nan=np.inf, posinf=np.inf) for each in errors)
            rows = blocks.mean(-1)
            xy, xx, yy = (np.einsum("rv,rv->r", *pair) for pair in ((wanted, found), (wanted, wanted), (found, found)))
            unrelated = (rows > 0.3) & (xy <= UNRELATED * np.sqrt(xx) * np.sqrt(yy))
            wrong = (rows > 1) | (blocks.max(-1) > BLOCK_SLACK) | unrelated
            clear = xx > wanted.shape[1] * (20 * tensor_type(self.kind).least_error) ** 2
            self.slopes, self.measured = self.slopes + float((xy / xx)[clear].sum()), self.measured + int(clear.sum())
        self.first_wrong = [*self.first_wrong, *(self.count + np.flatnonzero(wrong)[:3]).tolist()][:3]
        self.count, self.wrong = self.count + len(found), self.wrong + int(wrong.sum())
        self.worst, self.columns = max(self.worst, float(rows.max())), self.columns + groups.sum(0)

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
        """Noise averages out over a tensor, and a wrong scale doesn't. Coarse types do shrink their values."""
        error = max(tensor_type(self.kind).allowed_error(), tensor_type("BF16").allowed_error())
        return 0.9 if tensor_type(self.kind).shrinks else min(error * (1 + self.guided / 4), 0.42)


def _narrowest(values: Any) -> str:
    """A float tensor may have come through a 16-bit file, and then carries that one's rounding."""
    if not (values.view(np.uint32) & 0xFFFF).any():
        return "BF16"
    with np.errstate(all="ignore"):
        return "F16" if np.array_equal(values.astype(np.float16), values) else "F32"


def _errors(found: Any, wanted: Any, kind: TensorType) -> tuple[Any, Any]:
    """Of each group of each row, and of each block."""
    count, width = wanted.shape
    group = width if width % GROUP else GROUP
    shape = (count, -1, max(1, kind.block // group))  # rows, blocks, groups
    gaps = (found - wanted).reshape(count, -1, group)
    squares = (np.einsum("rgv,rgv->rg", gaps, gaps) / group).reshape(shape)
    largest = np.abs(wanted).reshape(count, -1, group).max(-1).reshape(shape)
    size = np.sqrt(np.square(largest).mean(-1, keepdims=True)) + 1e-30

    def relative(squares: Any) -> Any:
        return np.maximum(np.sqrt(squares) - kind.least_error, 0) / size

    return relative(squares).reshape(count, -1), relative(squares.mean(-1, keepdims=True))[..., 0]
