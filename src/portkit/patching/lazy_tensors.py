"""Reads upstream's lazy tensors as a sequence of small pieces, without ever holding a large one whole.

A lazy tensor records the operations that upstream applied. Only those that provably preserve every value, and the
values' order, are bypassed; everything else is computed by upstream's own recorded functions.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from portkit.quantization.encoders import NAMES

PIECE = 2**20  # values; a multiple of every block size
SLAB = 2**24
KEEP_ORDER = ("contiguous", "reshape", "view", "squeeze", "unsqueeze", "flatten", "clone")
VIEWS = ("__getitem__", "transpose", "permute", "swapaxes", "T")
JOINS = ("cat", "stack")
Loader = Callable[[], Any]


def is_lazy(value: Any) -> bool:
    return hasattr(type(value), "to_eager")


def operation(node: Any) -> str:
    function = node._func
    if node._args and hasattr(node._args[0], "data_range"):
        return "stored"
    if node._args and hasattr(node._args[0], "piece"):
        return "computed"
    if "numpy.<locals>" in getattr(function, "__qualname__", ""):
        return "numpy"
    if (code := getattr(function, "__code__", None)) and code.co_freevars == ("name",):  # a method, called by name
        return str(function.__closure__[0].cell_contents)
    return str(getattr(function, "__name__", ""))


def _parents(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)):
        return [parent for item in value for parent in _parents(item)]
    return [value] if is_lazy(value) else []


def _is_upcast(node: Any) -> bool:
    return operation(node) in ("to", "float") and node.dtype == torch.float32 and node._args[0].dtype in NAMES


def _all_nodes(node: Any, allowed: Callable[[Any], bool]) -> bool:
    return node._data is not None or (allowed(node) and all(_all_nodes(each, allowed) for each in _parents(node._args)))


def _only_rearranged(node: Any, operations: tuple[str, ...]) -> bool:
    """Return whether the tensor is stored values of one dtype, only rearranged by these operations or upcast."""
    stored = set()

    def allowed(each: Any) -> bool:
        if operation(each) == "stored":
            stored.add(each.dtype)
            return each.dtype in NAMES
        parents = _parents(each._args)
        same_type = operation(each) in operations and bool(parents) and all(p.dtype == each.dtype for p in parents)
        return (same_type or _is_upcast(each)) and all(parent._data is None for parent in parents)

    return _all_nodes(node, allowed) and len(stored) == 1


def _is_in_place(node: Any) -> bool:
    name = operation(node)
    return name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))


def evaluate(value: Any, widen: bool = True, memo: dict[int, Any] | None = None) -> Any:
    """Compute a lazy tensor like upstream's to_eager, but without caching results in the graph.

    With `widen` false, upcasts to f32 are skipped. `memo` holds the results of one evaluation, by node id.
    """
    memo = {} if memo is None else memo
    if isinstance(value, (list, tuple)):
        items = [evaluate(item, widen, memo) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if not is_lazy(value):
        return value
    if value._data is not None:
        return value._data
    if id(value) not in memo:
        arguments = evaluate(value._args, widen, memo)
        memo[id(value)] = arguments[0] if not widen and _is_upcast(value) else value._func(*arguments, **value._kwargs)
    return memo[id(value)]


def copy(value: Any) -> Any:
    """Return a lazy tensor that is evaluated apart from the original: neither keeps the other's values in memory."""
    memo: dict[int, Any] = {}
    writes = is_lazy(value) and not _all_nodes(value, lambda each: not _is_in_place(each))

    def copied(each: Any) -> Any:
        if isinstance(each, (list, tuple)):
            return (tuple if isinstance(each, tuple) else list)(map(copied, each))
        if is_lazy(each) and id(each) not in memo:
            if each._data is None:
                memo[id(each)] = type(each)(
                    meta=each._meta, args=copied(each._args), kwargs=each._kwargs, func=each._func
                )
            elif writes:  # values that are already in memory must not be changed twice
                memo[id(each)] = type(each)(meta=each._meta, args=(), func=partial(deepcopy, each._data))
        return memo.get(id(each), each)

    return copied(value)


def loader(value: Any) -> Loader:
    """Return a function that evaluates `value`. For a plain stored tensor, it keeps no lazy tensor alive."""
    stored = is_lazy(value) and value._data is None and operation(value) == "stored"
    return partial(value._func, *value._args) if stored else partial(evaluate, value)


@dataclass(frozen=True)
class Pieces:
    block: int  # values per quantization block; every piece holds whole blocks

    def of(self, node: Any) -> Iterator[Loader]:
        """Yield functions that each return the next piece of `node`, as a flat bf16, f16 or f32 torch tensor."""
        if not is_lazy(node) or node._data is not None:
            yield from self._split(evaluate(node))
            return
        name = operation(node)
        first: Any = next(iter(node._args), None)
        if name in ("stored", "computed") and node.dtype in NAMES:
            count = math.prod(node.shape)
            read = first.piece if name == "computed" else partial(_read, first.data_range, node.dtype)
            for start in range(0, count, PIECE):
                yield partial(read, start, min(PIECE, count - start))
        elif name == "numpy" or _is_upcast(node) or (name in KEEP_ORDER and first.dtype == node.dtype):
            yield from self.of(first)
        elif name in JOINS and self._joins_whole_blocks(node):
            for part in first:
                yield from self.of(part)
        elif _only_rearranged(node, VIEWS) and node.shape and (row := math.prod(node.shape[1:])) % self.block == 0:
            rows = max(1, SLAB // max(1, row))
            for start in range(0, node.shape[0], rows):  # mmap afresh for each slab, to release its pages
                yield from self._split(evaluate(node, widen=False)[start : start + rows])
        elif _all_nodes(node, lambda each: not _is_in_place(each)):
            yield from self._split(evaluate(node, widen=not _only_rearranged(node, (*VIEWS, *KEEP_ORDER, *JOINS))))
        else:  # an in-place operation, whose change other tensors may need to see
            yield from self._split(type(node).to_eager(node))

    def _joins_whole_blocks(self, node: Any) -> bool:
        axis = node._args[1] if len(node._args) > 1 else node._kwargs.get("dim", node._kwargs.get("axis", 0))
        parts = node._args[0]
        return axis == 0 and all(part.dtype == node.dtype and math.prod(part.shape) % self.block == 0 for part in parts)

    def _split(self, values: Any) -> Iterator[Loader]:
        if isinstance(values, np.ndarray):
            values = torch.from_numpy(np.ascontiguousarray(values))
        flat = values.detach().reshape(-1)
        for start in range(0, len(flat), PIECE):
            yield flat[start : start + PIECE].contiguous


def _read(stored: Any, dtype: Any, start: int, count: int) -> Any:
    buffer = np.empty(count * dtype.itemsize, np.uint8)
    with open(stored.filename, "rb") as file:  # noqa: PTH123
        file.seek(stored.offset + start * dtype.itemsize)
        if file.readinto(buffer.data) != len(buffer):
            raise OSError(f"{stored.filename} ended early")
    return torch.from_numpy(buffer).view(dtype)
