"""Follows the residual stream of each of GPTQ's forward passes, and saves it after each layer, for resuming."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from portkit.system.resuming import load_arrays, save_arrays

_current = threading.local()


@dataclass
class Stream:
    path: Path
    skipped: int = 0  # the layers that a stopped run had finished
    is_sum: bool = False  # whether the last layer's output was its input plus the results given to `add`
    values: Any = None  # this layer's input, plus those results so far
    layers_run: int = 0
    can_skip: bool = True  # whether the layers so far pass on nothing but their output

    @classmethod
    def resume(cls, path: Path) -> "Stream":
        saved = load_arrays(path)
        return cls(path, int(saved.get("layers", 0)), bool(saved.get("is_sum")))

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        _current.stream = self
        yield

    def add(self, result: Any) -> None:
        self.values = self.values + result if self.values is not None and self.values.shape == result.shape else None

    def is_known_sum(self, tokens: int, width: int) -> bool:
        """Return whether a result of this shape will be added to `values` as it is, to judge by the last layer."""
        return self.is_sum and self.values is not None and self.values.shape == (tokens, width)

    def minus(self, other: "Stream", columns: Any) -> Any:
        return (self.values - other.values)[:, columns]


def run_layer(number: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run a layer for this thread's stream, or skip it if a stopped run has got past it."""
    stream: Stream = _current.stream
    stream.can_skip &= number == stream.layers_run  # a model that loops comes back to its first layer
    stream.layers_run += 1
    if stream.layers_run <= stream.skipped:
        return args[0] if stream.layers_run < stream.skipped else torch.from_numpy(load_arrays(stream.path)["output"])
    stream.values = args[0].flatten(0, -2) if args else None
    output = forward(*args, **kwargs)
    stream.is_sum = stream.values is not None and _differ_by_a_bias(stream.values, output)
    stream.can_skip &= bool(args) and torch.is_tensor(output) and _is_immutable((*args, *kwargs.values()))
    if stream.can_skip:
        save_arrays(stream.path, {"layers": stream.layers_run, "is_sum": stream.is_sum, "output": output.numpy()})
    return output


def _differ_by_a_bias(values: Any, output: Any) -> bool:
    output = output[0] if isinstance(output, tuple) else output
    if output.numel() != values.numel():
        return False
    difference = output.reshape(values.shape) - values
    return bool((difference - difference.mean(0)).norm() <= 1e-4 * values.norm())


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return value is None or isinstance(value, (int, float, str, torch.Tensor))
