"""The interface between verification and each kind of model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from portkit.checks import Check
from portkit.gguf_file.model import GgufModel
from portkit.options import Options
from portkit.runtime.engine import Engine, Evaluation, Unsupported
from portkit.verification.lossless_pass import Job
from portkit.verification.reference import Reference


@dataclass(frozen=True)
class ExactRuns:
    """A model's runs with its weights in F32, all from one pass over them."""

    evaluations: dict[str, Evaluation]  # by name; "lossless" is on the usual text
    skipped: str | Unsupported = ""  # a note on what could not be run


@dataclass(frozen=True)
class Lossless:
    """The file's metadata with the source's lossless weights."""

    grade: str  # its key in thresholds.MAX_KL
    runs: ExactRuns
    run: Callable[[Job], Any]  # for anything more, with another pass over the source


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
    lossless: Lossless | str | None  # or why there is none; None if the file needs none

    def run_exactly(self, job: Job) -> Any:
        """Run a job on the most precise form of the model: the lossless one, or else the file itself in F32."""
        if isinstance(self.lossless, Lossless):
            return self.lossless.run(job)
        return job(self.engine.on_host().in_f32(), self.model)


@dataclass(frozen=True)
class Task:
    fits: Callable[[GgufModel, Reference], bool]
    run: Callable[[Engine, GgufModel, Reference], Evaluation] | None  # None if it can only be loaded
    compare: Callable[[Subject], Iterable[Check]]
    run_exactly: Callable[[Engine, GgufModel, Reference], ExactRuns] | None = None
    chats: bool = False
