"""Reads a source model into a `Checkpoint`, on which every later decision is based."""

from portkit.checkpoint.model import Adapter, Checkpoint, TensorInfo

__all__ = ["Adapter", "Checkpoint", "TensorInfo"]
