"""Tries configs in a worker: each is given random weights, converted, and run in llama.cpp and transformers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portkit import worker
from portkit.checkpoint import Checkpoint
from portkit.errors import PortkitError
from portkit.events import SILENT
from portkit.findings import PASSED
from portkit.intake.options import Options
from portkit.system.workspace import workspace
from portkit.upstream.runtime import Runtime
from portkit.verification.agreement import Agreement


class NoVerdict(PortkitError):
    """The miniature couldn't be made or run, which says nothing about the real model."""


class NotConverted(NoVerdict):
    """The converter fails on it, or a check refuses it."""


class NotLoaded(NoVerdict):
    """llama.cpp doesn't run what the converter made of it."""


@dataclass(frozen=True)
class Workbench:
    checkpoint: Checkpoint  # it lends its tokenizer
    options: Options
    runtime: Runtime
    tree: Path
    checked: bool = False  # a config is first put through the checks that need no runtime, and may be refused

    def job(self, name: str, config: dict[str, Any], *arguments: Any) -> Any:
        return worker.run(name, Checkpoint(self.checkpoint.source, config), *arguments, tree=self.tree)

    def portable(self) -> "Workbench":
        """For a worker."""
        checkpoint = replace(self.checkpoint, tensors={}, weights={}, vocabulary=None)
        return replace(self, checkpoint=checkpoint, runtime=replace(self.runtime, reporter=SILENT))

    def attempt(self, config: dict[str, Any], seed: int = 0) -> Agreement:
        with workspace() as scratch:
            found: Agreement = self.job("portkit.conversion.attempt:attempt", config, self.portable(), scratch, seed)
        return found

    def confirmed(self, found: Agreement, config: dict[str, Any]) -> Agreement:
        """Rounding alone may have chosen other experts, so a result that doesn't pass gets a second seed."""
        if found.result == PASSED:
            return found
        again = self.attempt(config, seed=1)
        return again if again.result == PASSED else max(found, again, key=Agreement.rank)
