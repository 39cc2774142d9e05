"""A patch: one upstream defect, the evidence for it, and the hooks that mend it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.patching.hooks import Hook
from portkit.patching.session import Upstream


@dataclass(frozen=True)
class Pending:
    """Belongs upstream, and has not been sent."""


@dataclass(frozen=True)
class Submitted:
    url: str


@dataclass(frozen=True)
class Backport:
    """Upstream has the fix; older commits need the patch."""


@dataclass(frozen=True)
class Ours:
    """Serves portkit's own promises, and is not meant for upstream."""


def always(checkpoint: Checkpoint) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Patch:
    """`name` and `defect` default to the name of the defining file and the first line of its docstring."""

    status: Pending | Submitted | Backport | Ours
    applies: Callable[[Checkpoint], bool]
    hooks: Mapping[str, Hook]  # by target, such as "GPT2Model.filter_tensors" or "gguf.quants.quantize"
    fixed: Callable[[Upstream], bool] | None = None  # tries upstream's code; True makes the patch stand aside
    after: "Sequence[Patch | str] | Patch" = ()  # patches, or their names, whose hooks go inside this one's
    name: str = ""
    defect: str = ""

    def __post_init__(self) -> None:
        definer = sys._getframe(2).f_globals  # past the generated __init__
        file = Path(definer.get("__file__", "patch"))
        object.__setattr__(
            self, "name", self.name or (file.parent.name if file.stem == "convert_wrapper" else file.stem)
        )
        object.__setattr__(self, "defect", self.defect or (definer.get("__doc__") or "").split("\n")[0])

    @property
    def follows(self) -> tuple[str, ...]:
        """The names in `after`."""
        given = (self.after,) if isinstance(self.after, (Patch, str)) else self.after
        return tuple(each.name if isinstance(each, Patch) else each for each in given)

    @property
    def standing(self) -> str:
        return type(self.status).__name__.lower()
