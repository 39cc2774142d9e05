"""Runs a model whose weights stay in the checkpoint, one layer at a time, on several inputs at once. For workers only.

The model's own forward pass runs as it is. Where it multiplies by a lazy weight, that weight is read a piece at a time,
used for all the inputs, and dropped. So memory holds one piece and the activations, whatever the model's size.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

import torch

from portkit.checkpoint.model import TensorInfo
from portkit.reference.lazy_weights import LazyWeight, Recipe, aten

T = TypeVar("T")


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


def _multiply(inputs: Any, weight: Recipe, on: str) -> Any:
    """Return `inputs @ weight`. A Linear's weight arrives transposed, and is read in its stored order."""
    inputs = inputs.to(on)
    if weight.kind is aten.t and weight.held is None:
        result = inputs.new_empty(weight.meta.shape[1], len(inputs))
        for rows, piece in weight.args[0].pieces():
            torch.mm(piece.to(on), inputs.T, out=result[rows])
        return result.T.cpu()
    result = inputs.new_zeros(len(inputs), weight.meta.shape[1])
    for rows, piece in weight.pieces():
        result.addmm_(inputs[:, rows], piece.to(on))
    return result.cpu()


@dataclass
class _Product:
    inputs: Any
    weight: Recipe
    result: Any = None


def _compute(products: list[_Product]) -> None:
    """Compute products with the same weight as one."""
    inputs = torch.cat([each.inputs for each in products])
    try:
        results = _multiply(inputs, products[0].weight, device())
    except torch.OutOfMemoryError:  # another program has taken the GPU's memory
        results = _multiply(inputs, products[0].weight, "cpu")
    for each, result in zip(products, results.split([len(each.inputs) for each in products]), strict=True):
        each.result = result.contiguous()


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

    def pause(self, product: _Product) -> None:
        self.waiting_for = product
        self.has_paused.release()
        self.may_run.acquire()

    def resume(self) -> None:
        self.waiting_for = None
        self.may_run.release()
        self.has_paused.acquire()
        if self.error:
            raise self.error


def run_together(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Call each function, without gradients, in step with the others, so that each weight is read once for all."""
    passes = ready = [_Pass(call) for call in calls]
    for each in passes:
        each.start()
    while ready:
        for each in ready:
            each.resume()
        waiting = {each: each.waiting_for for each in passes if each.waiting_for}
        # Texts go through different experts. Those that are ahead wait for the others.
        weights = (product.weight for product in waiting.values())
        earliest = min(weights, key=lambda weight: (*weight.position, math.inf), default=None)
        if ready := [each for each, product in waiting.items() if product.weight is earliest]:
            with torch.no_grad():
                _compute([waiting[each] for each in ready])
    return [each.result for each in passes]


def _mm(inputs: Any, weight: Any) -> Any:
    if isinstance(inputs, LazyWeight):
        return NotImplemented
    product = _Product(inputs, weight.recipe)
    if isinstance(current := threading.current_thread(), _Pass):
        current.pause(product)
    else:
        _compute([product])
    return product.result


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
