"""Loads the reference model for a calibration job, runs it, and reports the job's progress. For workers only."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from portkit.checkpoint import Checkpoint
from portkit.errors import OutOfResources, PortkitError, first_line
from portkit.fitting.inputs import JobInputs, Survey
from portkit.fitting.layout import layer_of
from portkit.fitting.weights import Weight
from portkit.reference import layers, loading, modeling
from portkit.reference.lazy_weights import Recipe
from portkit.reference.structure import use_fused_attention
from portkit.system.machine import cores, release_freed_memory
from portkit.system.worker import server
from portkit.system.workspace import workspace

T = TypeVar("T")
CALL_TOKENS = 1024  # in one forward pass
FLOPS_PER_CORE, FLOPS_ON_GPU = 5e10, 5e12  # roughly what this engine reaches


@contextmanager
def loaded(inputs: JobInputs) -> Iterator[Any]:
    """Yield the model, with lazy weights."""
    torch.set_num_threads(cores())
    with workspace() as scratch:
        yield load(inputs, inputs.checkpoint, scratch)


def load(inputs: JobInputs, checkpoint: Checkpoint, scratch: Any) -> Any:
    model = loading.load_model(checkpoint, scratch, inputs.trust_remote_code).requires_grad_(False)
    with suppress(Exception):  # then it keeps its eager attention
        use_fused_attention(model)
    return model


def batches(passages: Sequence[list[int]], tokens: int = CALL_TOKENS) -> list[Any]:
    return list(torch.tensor(passages).split(max(1, tokens // len(passages[0]))))


def unscored(length: int) -> int:
    """Return how many of a passage's first predictions are left out. They are far more sensitive than any later one."""
    return min(8, length // 2)


def run_to_the_head(model: Any, ids: Any) -> None:
    """Run the model, for a job that stops it at the head, whose logits would take much time and memory."""
    with suppress(layers.Stopped):
        modeling.outputs(model, input_ids=ids)


@dataclass
class Progress:
    """Reports the progress of a job that passes through the layers several times."""

    label: str
    depth: int
    passes: int = 1
    skipped: int = 0  # layers that a resumed pass doesn't run
    finished: int = 0  # passes
    layer: int | None = None

    def reach(self, layer: int | None) -> None:
        if layer is not None and self.skipped <= layer < self.depth and layer != self.layer:
            self.layer = layer
            release_freed_memory()
            self._send(self.finished * self.depth + layer - self.skipped)

    def finish_pass(self) -> None:
        self.finished += 1
        self._send(self.finished * self.depth - self.skipped)

    def _send(self, done: int) -> None:
        server.send("progress", (self.label, done, self.passes * self.depth - self.skipped, "layers"))


def run(
    inputs: JobInputs,
    calls: Sequence[Callable[[], T]],
    compute: Callable[[Weight, dict[int, Any]], Iterator[tuple[int, Any]]],
    progress: Progress | None = None,
    layer: int | None = None,
) -> list[T]:
    """Run the calls in step, with `compute` for each product. `layer` is the GGUF's layer, if names don't tell it."""

    def with_weight(operand: Recipe, waiting: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        weight = Weight(operand, inputs.layout, layer)
        if progress and weight.placements:
            progress.reach(layer_of(weight.placements[0].tensor))
        return compute(weight, waiting)

    with explaining_failures():
        return layers.run_together(calls, with_weight)


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except (PortkitError, OSError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error) or "out of memory" in str(error):
            raise OutOfResources("Calibration ran out of memory. Give a smaller --calibration-tokens.") from error
        raise loading.Unavailable(f"transformers can't run the source: {first_line(error)}") from error


def survey(inputs: JobInputs, ids: list[int]) -> Survey | str:
    """Run a few tokens through the model. Return what that shows, or why transformers can't run it."""
    found = set[str]()

    def note(weight: Weight, waiting: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        found.update(each.tensor for each in weight.placements)
        return ((call, weight.multiply(values)) for call, values in waiting.items())

    try:
        with loaded(inputs) as model:
            run(inputs, [partial(run_to_the_head, model, torch.tensor([ids]))], note)
    except loading.Unavailable as error:
        return str(error)
    flops = FLOPS_PER_CORE * cores() if layers.device() == "cpu" else FLOPS_ON_GPU
    return Survey(found, model.can_generate() and not model.config.is_encoder_decoder, flops)
