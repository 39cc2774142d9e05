"""Estimates how sensitive the predictions are to each weight: the diagonal Fisher information. For workers only.

With labels sampled from the model's own predictions, a weight's squared gradient is on average the curvature of the KL
in that weight. Only its row and column sums are kept. Each layer's input waits on disk, and the layer runs again when
the backward pass reaches it, so memory holds one layer's activations.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from portkit.fitting import running
from portkit.fitting.inputs import JobInputs, Tokens
from portkit.fitting.matching import Placement, find_rows, hash_matrix
from portkit.fitting.weights import Weight, round_activations
from portkit.gguf_file.types import ACTIVATION_BLOCKS
from portkit.reference import layers, loading, modeling
from portkit.reference.lazy_weights import Recipe
from portkit.reference.structure import OnLookup, wrap_layers
from portkit.system.resuming import load_arrays, save_arrays
from portkit.system.workspace import workspace

MOST_LOGITS, MOST_TOKENS = 2**26, 1024  # in one pass
SKETCH = 32  # random directions, along which a gradient's rows and columns are measured without forming it
FIRST_RUN, RECORDING, BACKWARD = "a layer's first run", "recording", "backward"


def measure(inputs: JobInputs, passages: Tokens) -> Path:
    """Return a file with each tensor's sums.

    `NAME.rows` and `NAME.columns` have a row for each of its matrices. `NAME.activations` has the KL from rounding its
    inputs, for each of ACTIVATION_BLOCKS.
    """
    sums = load_arrays(path := inputs.folder / "fisher.npz")
    with running.loaded(inputs) as model:
        vocabulary = len(model.get_input_embeddings().weight)
        batches = running.batches(passages, min(MOST_TOKENS, MOST_LOGITS // vocabulary))
        done = int(sums.pop("batches", 0))
        progress = running.Progress("Measuring gradients", 3 * inputs.layout.depth, len(batches) - done)
        gradients = _Gradients(inputs, sums, len(passages[0]), progress)
        wrap_layers(model, gradients.run_layer)
        for number, ids in enumerate(batches[done:], done + 1):
            torch.manual_seed(number)
            with running.explaining_failures():
                scale = (2 * len(passages) * (ids.shape[1] - running.unscored(ids.shape[1]))) ** -0.5
                layers.run_together([partial(gradients.run, model, ids, scale)], gradients.compute)
            if not all(np.isfinite(each).all() for each in sums.values()):
                raise loading.Unavailable("Its gradients aren't finite.")
            save_arrays(path, sums | {"batches": number})
            progress.finish_pass()
    return path


class _Gradients:
    """Pairs each product's inputs with the gradient of its outputs, which arrives as a product with the transpose."""

    def __init__(self, inputs: JobInputs, sums: dict[str, Any], length: int, progress: running.Progress) -> None:
        self.inputs, self.sums, self.length, self.progress = inputs, sums, length, progress
        self.phase = RECORDING
        self.recorded: list[tuple[list[Placement], Any, Any]] = []  # each product's places, first row and inputs

    def run(self, model: Any, ids: Any, scale: float) -> None:
        self.phase = RECORDING
        with torch.enable_grad(), workspace(self.inputs.folder) as self.scratch:
            self.names = itertools.count()
            with OnLookup(self._watch_lookup):
                logits = modeling.outputs(model, input_ids=ids)
            gradient = logits.detach().flatten(0, 1).softmax(-1)
            for rows in gradient.split(16):  # torch.multinomial takes many times as long
                labels = torch.searchsorted(totals := rows.cumsum(1), torch.rand(len(rows), 1) * totals[:, -1:])
                rows[torch.arange(len(rows)), labels[:, 0].clamp_(max=rows.shape[1] - 1)] -= 1
            gradient = gradient.mul_(scale).view_as(logits)
            gradient[:, : running.unscored(ids.shape[1])] = 0
            self.phase = BACKWARD
            logits.backward(gradient)
        self.recorded.clear()

    def run_layer(self, number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        depth = self.inputs.layout.depth
        phases = self._phase(FIRST_RUN, number), self._phase(RECORDING, 3 * depth - 2 * (number + 1))
        with torch.autograd.graph.saved_tensors_hooks(self._to_disk, self._from_disk):
            options = {"use_reentrant": False, "early_stop": False, "context_fn": lambda: phases}
            return checkpoint(partial(forward, **kwargs), *args, **options)

    @contextmanager
    def _phase(self, phase: str, step: int) -> Iterator[None]:
        self.progress.reach(step)
        before, self.phase = self.phase, phase
        self.recorded.clear()
        yield
        self.phase = before

    def _to_disk(self, tensor: Any) -> Any:
        if not tensor.requires_grad or tensor.is_leaf:
            return tensor
        np.save(path := self.scratch / f"{next(self.names)}.npy", tensor.detach().numpy())
        return path

    def _from_disk(self, saved: Any) -> Any:
        return torch.from_numpy(np.load(saved)) if isinstance(saved, Path) else saved

    def compute(self, operand: Recipe, waiting: dict[int, Any]) -> Iterator[tuple[int, Any]]:
        values = waiting[0].detach()
        if self.phase == RECORDING:
            weight = Weight(operand, self.inputs.layout)
            self.recorded.append((weight.placements, next(weight.pieces())[1][0].clone(), values))
            return iter([(0, weight.multiply(values))])
        ((_, result),) = layers.multiply(operand, {0: values})
        if self.phase == BACKWARD:
            first_row = operand.rows(0, 1)[0]
            for number, (placements, row, given) in reversed(list(enumerate(self.recorded))):
                if len(given) == len(values) and torch.equal(row, first_row):
                    del self.recorded[number]
                    self._add(placements, *self._squares(given, values), partial(_activation_losses, given, result))
                    break
        return iter([(0, result)])

    def _squares(self, given: Any, gradient: Any) -> tuple[Any, Any]:
        """Return the row and column sums of the squares of each passage's `gradient.T @ given`."""
        rows, columns = torch.zeros(gradient.shape[1]), torch.zeros(given.shape[1])
        for inputs, outputs in zip(given.split(self.length), gradient.split(self.length), strict=True):
            for total, one, other in ((rows, outputs, inputs), (columns, inputs, outputs)):
                signs = torch.randint(2, (other.shape[1], SKETCH)) * 2.0 - 1
                total += (one.T @ (other @ signs)).square().mean(1)
        return rows, columns

    def _add(
        self, placements: list[Placement], rows: Any, columns: Any, activations: Callable[[Any], Any] | None = None
    ) -> None:
        for each in placements:
            *stack, height, width = self.inputs.layout.tensors[each.tensor].shape
            own = rows[each.sources]
            by_row = self.sums.setdefault(f"{each.tensor}.rows", np.zeros((math.prod(stack), height), "f4"))
            by_column = self.sums.setdefault(f"{each.tensor}.columns", np.zeros((math.prod(stack), width), "f4"))
            by_row[each.matrix, each.rows.numpy()] += own.numpy()
            by_column[each.matrix] += (columns[each.columns] * own.sum() / columns.sum().clamp(min=1e-30)).numpy()
            if activations:
                total = self.sums.setdefault(f"{each.tensor}.activations", np.zeros(len(ACTIVATION_BLOCKS)))
                total += activations(each.columns) * float(own.sum() / rows.sum().clamp(min=1e-30))

    def _watch_lookup(self, rows: Any) -> Any:
        hashes, repeats = hash_matrix([(slice(0, len(rows)), rows)], False)[0].unique(return_inverse=True)
        placements = list(find_rows(self.inputs.layout, self.inputs.layout.tables(rows.shape[1]), hashes))

        def add(gradient: Any) -> None:
            squares = gradient.square()
            self._add(placements, torch.zeros(len(hashes)).index_add_(0, repeats, squares.sum(1)), squares.sum(0))

        rows = rows.detach().requires_grad_()
        rows.register_hook(add)
        return rows.clone()  # the model may scale it in place


def _activation_losses(given: Any, gradient: Any, columns: Any) -> Any:
    """Return the KL from rounding a product's inputs to 8 bits, for each size of block."""
    given, gradient = given[:, columns], gradient[:, columns]
    errors = (round_activations(given, block) - given for block in ACTIVATION_BLOCKS)
    return np.array([float(error.mul_(gradient).square_().sum()) for error in errors])
