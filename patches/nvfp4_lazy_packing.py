"""Upstream packs every NVFP4 weight before it writes the first, so it holds the whole model in memory.

This patch defers upstream's packing of each tensor until that tensor is written.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from portkit.patching import Original, Patch, Pending, Upstream, current, has_nvfp4, samples, stand_aside


class Packed(Exception):
    """Carries the bytes out of upstream's repacking, before it adds them to the file a second time."""


def lazy_bytes(shape: tuple[int, ...], compute: Any) -> Any:
    import gguf
    import numpy as np

    return gguf.LazyNumpyTensor(meta=gguf.LazyNumpyTensor.meta_with_dtype_and_shape(np.uint8, shape), func=compute)


def packed_shapes(weight: Any, scale: Any) -> tuple[tuple[int, int], list[int]]:
    """Return the shape of _nvfp4_pack's result, in bytes and in values. A block of 64 values takes 36 bytes."""
    rows, blocks = weight.shape[0], scale.shape[1] // 4
    return (rows, 36 * blocks), [rows, 64 * blocks]


def placeholder(compute: Any, weight: Any, scale: Any) -> tuple[Any, list[int]]:
    in_bytes, in_values = packed_shapes(weight, scale)
    return lazy_bytes(in_bytes, compute), in_values


@dataclass(frozen=True, slots=True)
class Expert:
    """A placeholder for one expert's bytes. There are so many that a lazy tensor for each would cost too much."""

    weight: Any
    scale: Any
    shape: tuple[int, int]

    def copy(self) -> "Expert":
        return self


def pack_lazily(original: Original, model: Any) -> None:
    import numpy as np

    from portkit.patching.streaming import evaluate, loader

    if not model.lazy:
        stand_aside()
        original()
        return
    session, pack, repack = current(), model._nvfp4_pack, type(model)._repack_nvfp4

    def run_repack(packer: Any, name: str, *tensors: Any) -> None:
        model_copy = copy.copy(model)
        model_copy._nvfp4_pack = packer
        repack(model_copy, name, *evaluate(tensors))
        vars(model).update(
            {key: value for key, value in vars(model_copy).items() if key not in vars(model) and value is not packer}
        )

    def capture(weight: Any, scale: Any) -> None:
        raise Packed(pack(weight, scale)[0])

    def replay(*arguments: Any) -> Any:
        try:
            run_repack(capture, *arguments)
        except Packed as packed:
            return packed.args[0]

    def expert(weight: Any, scale: Any) -> tuple[Expert, list[int]]:
        in_bytes, in_values = packed_shapes(weight, scale)
        return Expert(loader(weight), loader(scale), in_bytes), in_values

    def stack(stack_now: Original, experts: list[Any], axis: int = 0) -> Any:
        if not isinstance(experts[0], Expert):
            return stack_now(experts, axis=axis)

        def packed() -> Iterator[Any]:
            return (pack(each.weight(), each.scale())[0] for each in experts)

        stacked = lazy_bytes((len(experts), *experts[0].shape), lambda: np.stack(list(packed())))
        stacked.tofile = lambda file: file.writelines(packed())
        return stacked

    # Single weights may be reordered on their way to _nvfp4_pack; experts go straight there.
    model._repack_nvfp4 = lambda *arguments: run_repack(partial(placeholder, partial(replay, *arguments)), *arguments)
    model._nvfp4_pack = expert
    with (
        session.hook("LazyTorchTensor.to_eager", lambda _, cls, t: t if len(t.shape) > 1 else evaluate(t).clone()),
        session.hook("numpy.stack", stack),
    ):
        original()
    del model._repack_nvfp4, model._nvfp4_pack


def fixed(upstream: Upstream) -> bool:
    import numpy as np

    still_lazy = []

    def watch(add_tensor: Original, writer: Any, name: str, data: Any, *args: Any, **kwargs: Any) -> None:
        if data.dtype == np.uint8:
            still_lazy.append(not isinstance(data, np.ndarray))
        add_tensor(name, data, *args, **kwargs)

    base = samples.nemotron_h()
    modules = [name.removesuffix(".weight") for name in base.tensors if "_proj" in name]
    result = samples.packed(base, *modules).with_hooks({"gguf.GGUFWriter.add_tensor": watch}).convert(upstream)
    return not result.failure and still_lazy == [True] * 3  # a single weight, and two stacks of experts


PATCH = Patch(
    status=Pending(), applies=has_nvfp4, hooks={"ModelBase._generate_nvfp4_tensors": pack_lazily}, fixed=fixed
)
