"""Torch tensors that stay in the checkpoint until an operation needs their values. For workers only.

transformers loads them like any other, so its own renaming, stacking and fusing still apply. Those steps are recorded,
and replayed on the part that is read: a few rows of a matrix, or one expert of a stack.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch

from portkit.checkpoint import tensors
from portkit.checkpoint.model import TensorInfo

aten = torch.ops.aten
PIECE = 2**21  # values
KEEP_ORDER = (
    aten.alias, aten.detach, aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.clone, aten._to_copy
)  # fmt: skip
JOINS = (aten.cat, aten.stack)
RECORDED = (*KEEP_ORDER, *JOINS, aten.select, aten.slice, aten.t, aten.transpose, aten.permute, aten.expand)


def _map(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to every `kind` in an operation's arguments."""
    if isinstance(value, (list, tuple)):
        return [_map(kind, function, item) for item in value]
    return function(value) if isinstance(value, kind) else value


@dataclass(eq=False)
class Recipe:
    """Says how to compute a tensor: read it from the checkpoint, or apply an operation to other recipes."""

    meta: Any  # a tensor on the meta device, with the result's shape and dtype
    position: tuple[int, ...]  # the numbers of its layer and its expert, as far as it has them
    stored: TensorInfo | None = None
    operation: Any = None
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    held: Any = None  # its values, once something has written to them
    views: dict[str, "Recipe"] = field(default_factory=dict)  # so that the same view is the same recipe

    @property
    def kind(self) -> Any:
        return self.operation and self.operation.overloadpacket

    def whole(self) -> Any:
        if self.held is not None:
            return self.held
        if self.stored:
            return tensors.load(self.stored)
        return self.operation(*_map(Recipe, Recipe.whole, self.args), **self.kwargs)

    def rows(self, start: int, stop: int) -> Any:
        """Return a slice of the first axis, and read as little else as the recorded operations allow."""
        size = math.prod(self.meta.shape[1:])
        return self._flat(start * size, stop * size).reshape(stop - start, *self.meta.shape[1:])

    def pieces(self) -> Iterator[tuple[slice, Any]]:
        """Yield the tensor a few rows at a time, each piece with its place on the first axis."""
        count, step = len(self.meta), max(1, PIECE // max(1, math.prod(self.meta.shape[1:])))
        for start in range(0, count, step):
            yield slice(start, start + step), self.rows(start, min(start + step, count))

    def _flat(self, start: int, stop: int) -> Any:
        if self.held is not None:
            return self.held.reshape(-1)[start:stop]
        if self.stored:
            return tensors.load(self.stored, start, stop)
        parent, axes = self.args[0], self._axes()
        if self.kind in KEEP_ORDER:
            return parent._flat(start, stop).to(self.meta.dtype)
        if self.kind in (aten.select, aten.slice) and axes == {0} and self.args[4:] in ([], [1]):
            row = slice([*self.args, None, None][2], None).indices(len(parent.meta))[0]
            offset = row * math.prod(parent.meta.shape[1:])
            return parent._flat(offset + start, offset + stop)
        if self.kind in JOINS and (joined := self._from_parts(min(axes), start, stop)) is not None:
            return joined
        size = math.prod(self.meta.shape[1:])
        first, last = (0, None) if 0 in axes else (start // size, -(-stop // size))
        return _replay(self, first, last)[start - first * size : stop - first * size]

    def _axes(self) -> set[int]:
        """Return the axes that the operation moves, cuts or joins along."""
        rank = self.meta.ndim + (self.kind is aten.select)
        if self.kind is aten.permute:
            return {axis for axis, source in enumerate(self.args[1]) if source % rank != axis}
        if self.kind in (aten.transpose, aten.select, aten.slice, *JOINS):
            return {axis % rank for axis in self.args[1 : 3 if self.kind is aten.transpose else 2] or [0]}
        return {0}

    def _from_parts(self, axis: int, start: int, stop: int) -> Any:
        """Read a range of joined tensors from its parts, or return None if the parts alternate within it."""
        outer = math.prod(self.meta.shape[:axis])
        index, begin = divmod(start, length := self.meta.numel() // outer)
        if (end := begin + stop - start) > length:
            return None
        pieces = []
        for part in self.args[0]:
            size = part.meta.numel() // outer
            if begin < size and end > 0 and size:
                pieces.append(part._flat(index * size + max(begin, 0), index * size + min(end, size)))
            begin, end = begin - size, end - size
        return (torch.cat(pieces) if pieces[1:] else pieces[0]).to(self.meta.dtype)

    def hold(self) -> None:
        """Keep the values in memory from now on, so that what is written to them stays."""
        if self.held is None and self.operation and self.operation.is_view:
            self.args[0].hold()
        elif self.held is None:
            self.held = self.whole().clone()
        _replay.cache_clear()


@lru_cache(maxsize=1)
def _replay(recipe: Recipe, first: int, last: int | None) -> Any:
    """Apply the operation to these rows of its inputs, or to all of them. The next piece probably needs the same."""
    read = Recipe.whole if last is None else partial(Recipe.rows, start=first, stop=last)
    return recipe.operation(*_map(Recipe, read, recipe.args), **recipe.kwargs).reshape(-1)


class LazyWeight(torch.Tensor):  # type: ignore[misc]
    """A tensor without storage. An operation that only rearranges it gives another, and any other reads it."""

    recipe: Recipe
    piecewise: ClassVar[Mapping[Any, Callable[..., Any]]] = {}  # operations that needn't read it whole

    @staticmethod
    def __new__(cls, recipe: Recipe) -> Any:
        meta = recipe.meta
        weight = cls._make_wrapper_subclass(cls, meta.shape, strides=meta.stride(), dtype=meta.dtype, device="cpu")
        weight.recipe = recipe
        return weight

    @classmethod
    def of(cls, name: str, info: TensorInfo) -> Any:
        meta = torch.empty(info.shape, dtype=tensors.DTYPES[info.dtype], device="meta")
        return cls(Recipe(meta, tuple(map(int, re.findall(r"\.(\d+)(?=\.)", name))), info))

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        torch.utils.swap_tensors(self, torch.nn.Parameter(value, self.requires_grad))

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = operation.overloadpacket, kwargs or {}
        inputs = args[0] if kind in JOINS else args[:1]
        stays_here = str(kwargs.get("device") or "cpu") == "cpu" and operation is not aten.view.dtype
        if kind in RECORDED and stays_here and all(isinstance(each, cls) for each in inputs):
            return cls(_record(operation, _map(cls, lambda each: each.recipe, args), kwargs))
        if kind in cls.piecewise and (result := cls.piecewise[kind](*args, **kwargs)) is not NotImplemented:
            return result
        writes = operation.__name__.partition(".")[0].endswith("_") and isinstance(args[0], cls)
        if writes:
            args[0].recipe.hold()
        read = partial(_map, cls, lambda each: each.recipe.whole())
        result = operation(*read(args), **{key: read(value) for key, value in kwargs.items()})
        return args[0] if writes else result


def _record(operation: Any, args: list[Any], kwargs: dict[str, Any]) -> Recipe:
    kind = operation.overloadpacket
    parent: Recipe = args[0][0] if kind in JOINS else args[0]
    key = f"{operation}{args[1:]}{kwargs}"
    if key in parent.views:
        return parent.views[key]
    meta = operation(*_map(Recipe, lambda each: each.meta, args), **{k: v for k, v in kwargs.items() if k != "device"})
    position = parent.position[:-1] if kind is aten.stack else parent.position
    recipe = Recipe(meta, (*position, args[2]) if kind is aten.select else position, None, operation, args, kwargs)
    if operation.is_view:
        parent.views[key] = recipe
    return recipe


def load_all(model: Any) -> None:
    """Read every lazy weight of the model into memory, one at a time."""
    for weight in [*model.parameters(), *model.buffers()]:
        if isinstance(weight, LazyWeight):
            weight.data = weight.recipe.whole().contiguous()
