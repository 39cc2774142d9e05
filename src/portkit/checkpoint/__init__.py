"""Reads a checkpoint into one value, from which every later decision is made."""

from portkit.checkpoint.model import Adapter, Checkpoint, TensorInfo

__all__ = ["Adapter", "Checkpoint", "TensorInfo"]
