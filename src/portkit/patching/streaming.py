"""Upstream's lazy tensors in pieces, for hooks. It loads torch, so import it inside the hook."""

from portkit.fast.graph import Pieces, evaluate, is_lazy, loader
from portkit.fast.kernels import encoder
from portkit.fast.stream import write

__all__ = ["Pieces", "encoder", "evaluate", "is_lazy", "loader", "write"]
