"""Tries configs in a worker: each is given random weights, converted, and run in llama.cpp and transformers."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from portkit.atlas.agreement import Agreement
from portkit.checkpoint import Adapter, Checkpoint
from portkit.checks import PASSED
from portkit.conversion.context import ConversionContext
from portkit.conversion.write import with_separate_findings
from portkit.errors import PortkitError
from portkit.events import SILENT
from portkit.runtime.binaries import Runtime
from portkit.system import worker
from portkit.system.worker import Worker
from portkit.system.workspace import workspace

if TYPE_CHECKING:
    from portkit.atlas import miniature_run
else:
    miniature_run = worker.module("portkit.atlas.miniature_run")

P = ParamSpec("P")
T = TypeVar("T")


class NoVerdict(PortkitError):
    """The miniature couldn't be made or run, which says nothing about the real model."""


class NotConverted(NoVerdict):
    """The converter fails on the miniature, or a check refuses it."""


class NotLoaded(NoVerdict):
    """llama.cpp can't load or run the converted miniature."""


def with_stand_in_tokenizer(checkpoint: Checkpoint, tokens: int, folder: Path) -> Checkpoint:
    """Return the checkpoint with a tokenizer.json of this size in `folder`. Some converters count its tokens."""
    model = {"type": "BPE", "vocab": {str(i): i for i in range(tokens)}, "merges": [], "byte_fallback": True}
    text = json.dumps({"model": model, "added_tokens": [], "decoder": {"type": "Sequence", "decoders": []}})
    (path := folder / "tokenizer.json").write_text(text)
    return replace(checkpoint, files={path.name: path}, texts={path.name: text})


@dataclass(frozen=True)
class Workbench:
    context: ConversionContext  # its checkpoint supplies the tokenizer
    runtime: Runtime
    checked: bool = False  # whether to first run the checks that need no runtime, which may refuse a config
    adapter: Adapter | None = None  # a random adapter like this one runs on top of each model

    def run(
        self, job: Callable[Concatenate[Checkpoint, P], T], config: dict[str, Any], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a job in a worker, on a checkpoint that has only this config."""
        return Worker(self.context.tree).run(job, Checkpoint(self.context.source.source, config), *args, **kwargs)

    def portable(self) -> "Workbench":
        """Return the workbench without what a worker doesn't need or can't be sent."""
        stripped = replace(self.context.checkpoint, tensors={}, weights={}, vocabulary=None)
        context = replace(
            with_separate_findings(self.context), source=stripped, checkpoint=stripped, inputs=(), adapter_to_merge=None
        )
        return replace(self, context=context, runtime=replace(self.runtime, reporter=SILENT))

    def attempt(self, config: dict[str, Any], seed: int = 0) -> Agreement:
        with workspace() as scratch:
            return self.run(miniature_run.compare_engines, config, self.portable(), scratch, seed)

    def confirmed(self, first: Agreement, config: dict[str, Any]) -> Agreement:
        """Retry a result that doesn't pass with a second seed, as rounding alone may route to other experts."""
        if first.result == PASSED:
            return first
        second = self.attempt(config, seed=1)
        return second if second.result == PASSED else max(first, second, key=Agreement.rank)
