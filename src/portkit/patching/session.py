"""The state that hooks can access while upstream's converter runs."""

import importlib
import io
import json
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checks import Findings
from portkit.patching.hooks import Hook, hooked


@dataclass(frozen=True)
class Upstream:
    """The loaded converter. Its classes are found by name, whichever file holds them at this commit."""

    root: Path
    classes: Mapping[str, Any]

    def __getitem__(self, dotted: str) -> Any:
        first, *rest = dotted.split(".")
        if first in self.classes:
            return reduce(getattr, rest, self.classes[first])
        resolved = importlib.import_module(first)
        for part in rest:
            resolved = (
                getattr(resolved, part)
                if hasattr(resolved, part)
                else importlib.import_module(f"{resolved.__name__}.{part}")
            )
        return resolved

    def trial(self, name: str, **config: Any) -> Any:
        """Build upstream's model class `name` from `config`, without weights. With no model_type, no defaults apply."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps({"model_type": "trial"} | config))
            return self[name](Path(folder), self["gguf.LlamaFileType"].ALL_F32, Path(folder, "out.gguf"))

    def hook(self, target: str, hook: Hook) -> AbstractContextManager[None]:
        owner, _, attribute = target.rpartition(".")
        return hooked(self[owner], attribute, hook)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Silence all output inside the block, and afterwards undo whatever upstream set on its classes."""
        before, level = {cls: dict(vars(cls)) for cls in self.classes.values()}, logging.root.manager.disable
        logging.disable()
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                yield
        finally:
            logging.disable(level)
            for cls, attributes in before.items():
                for name in vars(cls).keys() - attributes.keys():
                    delattr(cls, name)
                for name, value in attributes.items():
                    if name not in vars(cls) or vars(cls)[name] is not value:
                        setattr(cls, name, value)

    def runtime_source(self, path: str) -> str:
        return (self.root / path).read_text(encoding="utf-8")


@dataclass
class Session:
    upstream: Upstream
    checkpoint: Checkpoint
    folder: Path  # the staged checkpoint, which hooks may write to
    findings: Findings
    pre_tokenizer: str | None = None
    trust_remote_code: bool = False
    calls: Counter[str] = field(default_factory=Counter)  # by patch: the calls in which it changed something
    running: list[str] = field(default_factory=list)

    def hook(self, target: str, hook: Hook) -> AbstractContextManager[None]:
        """Route calls of `target` through `hook`, inside a `with` block."""
        return self.upstream.hook(target, hook)


active: list[Session] = []


def current() -> Session:
    return active[-1]


def stand_aside() -> None:
    """Record that the running hook's call changed nothing, so that it doesn't count as the patch firing."""
    session = current()
    session.calls[session.running[-1]] -= 1
