"""The interface between verification and each kind of model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from portkit.checks import Check
from portkit.gguf_file.model import GgufModel
from portkit.options import Options
from portkit.runtime.engine import Engine, Evaluation
from portkit.verification.reference import Reference


@dataclass(frozen=True)
class Runnable:
    path: Path
    grade: str  # its key in thresholds.MAX_KL
    is_original: bool = True


@dataclass(frozen=True)
class Subject:
    """A file that loads, with its reference and the results of the checks so far."""

    model: GgufModel
    file_type: str
    evaluation: Evaluation
    options: Options
    engine: Engine
    reference: Reference
    checks: dict[str, Check]
    restored: Runnable | str | None  # a copy with lossless weights, why there is none, or None if none is needed


@dataclass(frozen=True)
class Task:
    fits: Callable[[GgufModel, Reference], bool]
    run: Callable[[Engine, Path, GgufModel, Reference], Evaluation] | None  # None if it can only be loaded
    compare: Callable[[Subject], Iterable[Check]]
    chats: bool = False
