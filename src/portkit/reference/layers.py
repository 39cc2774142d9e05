"""Runs a model whose weights stay in the checkpoint, one layer at a time, on several inputs at once. For workers only.

The model's own forward pass runs as it is. Where it multiplies by a lazy weight, that weight is read a piece at a time,
used for all the inputs, and dropped. So memory holds one piece and the activations, whatever the model's size.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

import torch

from portkit.checkpoint.model import TensorInfo
from portkit.reference.lazy_weights import LazyWeight, Recipe, aten

T = TypeVar("T")
Pieces = Iterable[tuple[slice, Any]]  # a matrix, a few rows at a time, each piece with its place
# Gets a weight, and the inputs of each call that waits to multiply by it. It yields each call's number and its result,
# and that call runs on to its next product before the next result is asked for.
Compute = Callable[[Recipe, dict[int, Any]], Iterator[tuple[int, Any]]]


@cache
def device() -> str:
    """Return where the weights are multiplied: on CUDA or Metal if torch has one that works, in true float32."""
    name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    torch.set_float32_matmul_precision("highest")
    values = torch.sin(torch.arange(256.0 * 256)).reshape(256, 256)
    try:  # a GPU may be full, be too old for this torch, or be set to round its inputs to 16 bits
        return name if torch.allclose((values.to(name) @ values.to(name)).cpu(), values @ values, atol=2e-4) else "cpu"
    except RuntimeError:
        return "cpu"


def stored_order(weight: Recipe) -> tuple[Recipe, bool]:
    """Return the matrix that `weight` is a plain view of, and whether `weight` is its transpose."""
    transposed = False
    while weight.kind in (aten.t, aten.detach, aten.alias) and weight.held is None:
        weight, transposed = weight.args[0], transposed != (weight.kind is aten.t)
    return weight, transposed


def _multiply_on(on: str, inputs: Any, pieces: Pieces, width: int, transposed: bool) -> Any:
    inputs = inputs.to(on)
    result = inputs.new_empty(len(inputs), width) if transposed else inputs.new_zeros(len(inputs), width)
    for rows, piece in pieces:
        if transposed:
            torch.mm(inputs, piece.to(on).T, out=result[:, rows])
        else:
            result.addmm_(inputs[:, rows], piece.to(on))
    return result.cpu()


def multiply_by_pieces(inputs: Any, pieces: Callable[[], Pieces], width: int, transposed: bool = True) -> Any:
    """Return `inputs` times a matrix that comes a few rows at a time, or times its transpose, with `width` columns."""
    try:
        return _multiply_on(device(), inputs, pieces(), width, transposed)
    except torch.OutOfMemoryError:  # another program has taken the GPU's memory
        return _multiply_on("cpu", inputs, pieces(), width, transposed)


def multiply(weight: Recipe, inputs: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    """Multiply all the calls' inputs by the weight at once, reading it in its stored order."""
    stored, transposed = stored_order(weight)
    results = multiply_by_pieces(torch.cat(list(inputs.values())), stored.pieces, weight.meta.shape[1], transposed)
    parts = results.split(list(map(len, inputs.values())))
    return zip(inputs, map(torch.clone, parts) if parts[1:] else [results], strict=True)  # a view would keep them all


class Stopped(Exception):
    """Raised in a call whose product was answered with None, since nothing needs the rest of its forward pass."""


@dataclass
class _Product:
    inputs: Any
    weight: Recipe
    result: Any = None


class _Pass(threading.Thread, Generic[T]):
    """One forward pass, which pauses at each product with a lazy weight. Only one thread runs at a time."""

    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self.call, self.may_run, self.has_paused = call, threading.Semaphore(0), threading.Semaphore(0)
        self.waiting_for: _Product | None = None
        self.error: BaseException | None = None
        self.result: T

    def run(self) -> None:
        self.may_run.acquire()
        try:
            with torch.no_grad():
                self.result = self.call()
        except BaseException as error:
            self.error = error
        self.has_paused.release()

    def pause(self, product: _Product) -> Any:
        self.waiting_for = product
        self.has_paused.release()
        self.may_run.acquire()
        return product.result

    def resume(self, result: Any = None) -> None:
        if self.waiting_for:
            self.waiting_for.result = result
        self.waiting_for = None
        self.may_run.release()
        self.has_paused.acquire()
        if self.error:
            raise self.error


def run_together(calls: Sequence[Callable[[], T]], compute: Compute = multiply) -> list[T]:
    """Call each function, without gradients, in step with the others, so that each weight is read once for all."""
    passes = [_Pass(call) for call in calls]
    for each in passes:
        each.start()
        each.resume()
    while waiting := {number: each.waiting_for.weight for number, each in enumerate(passes) if each.waiting_for}:
        # Texts go through different experts. Those that are ahead wait for the others.
        earliest = min(waiting.values(), key=lambda weight: (*weight.position, math.inf))
        inputs = {
            number: each.waiting_for.inputs
            for number, each in enumerate(passes)
            if each.waiting_for and waiting[number] is earliest
        }
        with torch.no_grad():
            for number, result in compute(earliest, inputs):
                passes[number].resume(result)
    return [each.result for each in passes]


def _mm(inputs: Any, weight: Any) -> Any:
    if isinstance(inputs, LazyWeight):
        return NotImplemented if isinstance(weight, LazyWeight) else _mm(weight.t(), inputs.t()).t().contiguous()
    if not isinstance(current := threading.current_thread(), _Pass):
        return next(multiply(weight.recipe, {0: inputs}))[1]
    if (result := current.pause(_Product(inputs, weight.recipe))) is None:
        raise Stopped
    return result


def _addmm(bias: Any, inputs: Any, weight: Any, beta: float = 1, alpha: float = 1) -> Any:
    return NotImplemented if isinstance(inputs, LazyWeight) else beta * bias + alpha * torch.mm(inputs, weight)


def _bmm(inputs: Any, weights: Any) -> Any:
    return torch.stack([torch.mm(inputs[i], weights[i]) for i in range(len(weights))])


def _embedding(table: Any, ids: Any, *_: Any) -> Any:
    if not isinstance(table, LazyWeight) or isinstance(ids, LazyWeight) or not ids.numel():
        return NotImplemented
    wanted, places = ids.unique(return_inverse=True)
    if wanted[0] < 0 or wanted[-1] >= len(table):
        raise IndexError("index out of range in self")
    return torch.cat([table.recipe.rows(row, row + 1) for row in wanted.tolist()])[places]


def _equal(first: Any, second: Any) -> Any:
    """transformers compares a tied head with the embeddings."""
    if not (isinstance(first, LazyWeight) and isinstance(second, LazyWeight) and first.shape == second.shape):
        return NotImplemented
    pairs = zip(first.recipe.pieces(), second.recipe.pieces(), strict=True)
    return all(torch.equal(one, other) for (_, one), (_, other) in pairs)


def _split(weight: Any, sizes: int | list[int], axis: int = 0) -> list[Any]:
    length = weight.shape[axis]
    ends = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else torch.tensor(sizes).cumsum(0).tolist()
    return [aten.slice(weight, axis, start, end) for start, end in zip([0, *ends], ends, strict=False)]


class _Weight(LazyWeight):
    piecewise: ClassVar[Mapping[Any, Callable[..., Any]]] = {
        aten.mm: _mm,
        aten.addmm: _addmm,
        aten.bmm: _bmm,
        aten.embedding: _embedding,
        aten.equal: _equal,
        aten.split: _split,
        aten.split_with_sizes: _split,
        aten.unbind: lambda weight, axis=0: [weight.select(axis, i) for i in range(weight.shape[axis])],
    }


def lazy_weight(name: str, info: TensorInfo) -> Any:
    return _Weight.of(name, info)
