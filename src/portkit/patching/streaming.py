"""Lets hooks stream upstream's lazy tensors in pieces. It loads torch, so import it inside the hook."""

from portkit.patching.lazy_tensors import Pieces, evaluate, is_lazy, loader
from portkit.quantization.encoders import encoder
from portkit.quantization.parallel import write

__all__ = ["Pieces", "encoder", "evaluate", "is_lazy", "loader", "write"]
