"""Scans the source's weights for all-zero matrices, and for the cause of a NaN or Inf in the output."""

import re

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.model import TensorInfo
from portkit.checks import Findings
from portkit.errors import list_some
from portkit.gguf_file.types import tensor_type


def check_zeros(checkpoint: Checkpoint, findings: Findings) -> None:
    """Warn about matrices that are all zeros. A healthy matrix costs only one small read."""
    zero = [
        name
        for name, info in sorted(checkpoint.tensors.items())
        if name.endswith("weight") and len(info.shape) > 1 and info.dtype in tensors.DTYPES and tensors.is_zero(info)
    ]
    if zero:
        findings.warn(
            f"All zeros: {list_some(zero)}. If that isn't intended, the download didn't finish: fetch it again."
        )


def explain_value(stored: dict[str, TensorInfo], output: str, kind: str) -> str:
    """Name the source tensor that made the tensor `output`, of the type `kind`, non-finite."""
    layer = match[0] if (match := re.search(r"\.\d+\.", output)) else "\0"
    overflow = None
    for name, info in sorted(stored.items(), key=lambda item: layer not in item[0]):
        if (
            not info.dtype.startswith(("F", "BF"))
            or info.dtype not in tensors.DTYPES
            or name.endswith(("_min", "_max"))
        ):
            continue
        if overflow and layer not in name:
            break
        for piece in tensors.pieces(info):
            largest = float(piece.abs().max()) if len(piece) else 0.0
            if not largest < float("inf"):
                return (
                    f"{name} holds {'NaN' if largest != largest else 'Inf'}, which no output type can make right. "
                    "Download the weights again, or take a checkpoint from before training diverged."
                )
            if largest > tensor_type(kind).largest and len(info.shape) > 1:
                overflow = overflow or (name, largest)
    if overflow:
        name, limit = overflow[0], tensor_type(kind).largest
        return f"{name} holds {overflow[1]:.4g}, and {kind} ends at {limit:.6g}. Use --outtype bf16 or f32."
    return f"{output} is not finite as {kind}, though the source's values are. Try --outtype f32, and check its scales."
