"""Refuses a ternary output type for weights that aren't ternary, of which it would keep almost nothing."""

from typing import Any

import numpy as np

from portkit.checks import Findings
from portkit.patching import Original, lazy_tensors

TYPES = ("TQ1_0", "TQ2_0")
BLOCK = 256  # values that share a scale
MATRICES = 8  # about one layer's
TOLERANCE = 0.01  # of a block's scale, for weights that were stored in 16 bits


class TernaryCheck:
    """A hook on the converter's quantizer, which looks at the first matrices that get a ternary type."""

    def __init__(self, findings: Findings) -> None:
        self.findings, self.left = findings, MATRICES

    def __call__(self, original: Original, data: Any, qtype: Any) -> Any:
        if qtype.name in TYPES and self.left and not data.shape[-1] % BLOCK:
            self.left -= 1
            self.findings.ran("ternary")
            if not _is_ternary(lazy_tensors.evaluate(lazy_tensors.copy(data))):
                self.left = 0
                self.findings.refuse(
                    f"{qtype.name.lower()} holds only weights that are -1, 0 or 1 times a scale, as BitNet's are. This "
                    "model's are not, and the file would be useless. The smallest types for it are iq2_m and q2_k.",
                    "ternary",
                )
        return original(data, qtype)


def _is_ternary(values: Any) -> bool:
    sizes = np.abs(np.asarray(values).reshape(-1, BLOCK))
    scales = sizes.max(-1, keepdims=True)
    return bool((np.minimum(sizes, scales - sizes) <= TOLERANCE * scales).all())
