"""What the examination needs to know of a kind of model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from portkit.gguf_file.header import Header
from portkit.verification.evaluation import Evaluation, Trial
from portkit.verification.report import Check
from portkit.verification.standards import Standard


@dataclass(frozen=True)
class Subject:
    """A file that loads, and what it is held against."""

    gguf: Path
    file_type: str
    evaluation: Evaluation
    bos: int | None
    trial: Trial
    standard: Standard
    scratch: Path


@dataclass(frozen=True)
class Task:
    fits: Callable[[Header], bool]
    runs: bool  # whether its outputs can be computed, or it can only be loaded
    compare: Callable[[Subject], Iterable[Check]]
