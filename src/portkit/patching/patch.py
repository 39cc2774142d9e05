"""Defines `Patch`: one upstream defect, the test for whether it applies, and the hooks that fix it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.patching.hooks import Hook
from portkit.patching.session import Upstream


@dataclass(frozen=True)
class Pending:
    """The status of a fix that belongs upstream, and has not been submitted."""


@dataclass(frozen=True)
class Submitted:
    url: str


@dataclass(frozen=True)
class Backport:
    """The status of a fix that upstream already has, and that only older commits need."""


@dataclass(frozen=True)
class Ours:
    """The status of a patch that serves portkit's own guarantees, and is not meant for upstream."""


def always(checkpoint: Checkpoint) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Patch:
    """A fix for one defect of llama.cpp's converter, installed for each checkpoint where `applies` is true.

    `name` and `defect` default to the name of the defining file and the first line of its docstring.
    """

    status: Pending | Submitted | Backport | Ours
    applies: Callable[[Checkpoint], bool]
    hooks: Mapping[str, Hook]  # by target, such as "GPT2Model.filter_tensors" or "gguf.quants.quantize"
    fixed: Callable[[Upstream], bool] | None = None  # tests upstream's code; if True, the patch isn't installed
    after: "Sequence[Patch | str] | Patch" = ()  # patches, or their names, whose hooks nest inside this one's
    name: str = ""
    defect: str = ""

    def __post_init__(self) -> None:
        caller_globals = sys._getframe(2).f_globals  # past the generated __init__
        file = Path(caller_globals.get("__file__", "patch"))
        object.__setattr__(
            self, "name", self.name or (file.parent.name if file.stem == "convert_wrapper" else file.stem)
        )
        object.__setattr__(self, "defect", self.defect or (caller_globals.get("__doc__") or "").split("\n")[0])

    @property
    def follows(self) -> tuple[str, ...]:
        """The names in `after`."""
        given = (self.after,) if isinstance(self.after, (Patch, str)) else self.after
        return tuple(each.name if isinstance(each, Patch) else each for each in given)

    @property
    def standing(self) -> str:
        return type(self.status).__name__.lower()
