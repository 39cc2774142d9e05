"""Defines what the calibration jobs in a worker get and return."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.fitting.layout import Layout

Tokens = list[list[int]]  # passages of equal length


@dataclass(frozen=True)
class JobInputs:
    checkpoint: Checkpoint
    trust_remote_code: bool
    layout: Layout
    folder: Path  # keeps a job's finished parts, for resuming


@dataclass(frozen=True)
class Encoding:
    """Says how a model's matrices are rounded."""

    types: Mapping[str, str]  # by tensor, for those that are quantized
    importances: Path  # the planner's folder, with each tensor's imatrix values
    library: Path  # libggml-base
    stored: Path | None = None  # a folder for GPTQ's blocks, which take the place of ggml's

    def importance(self, tensor: str, matrix: int, width: int) -> Any:
        import numpy as np

        path = self.importances / f"{tensor}.importance"
        return np.fromfile(path, np.float32, width, offset=4 * matrix * width) if path.exists() else None


@dataclass(frozen=True)
class Survey:
    """What a first, short run of the reference model shows."""

    found: set[str]  # the GGUF's tensors that it multiplies by
    generates: bool
    flops: float  # about what this machine reaches
