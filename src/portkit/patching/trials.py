"""Runs upstream's own scripts on a tiny checkpoint, to see whether they still show a defect."""

import json
import runpy
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from portkit.errors import first_line
from portkit.patching.hooks import Hook, Original
from portkit.patching.session import Upstream

RANK, ALPHA = 2, 6


@dataclass(frozen=True)
class Result:
    """What upstream wrote. It is empty after a failure, so a test for the correct value is then false."""

    metadata: dict[str, Any] = field(default_factory=dict)  # with "{arch}" for the architecture's name
    tensors: dict[str, Any] = field(default_factory=dict)  # numpy arrays; of bytes, where the type is packed
    failure: str | None = None

    def has_tensors_of(self, other: "Result") -> bool:
        return (
            bool(self.tensors)
            and self.tensors.keys() == other.tensors.keys()
            and all(_equal(tensor, other.tensors[name]) for name, tensor in self.tensors.items())
        )

    def adds(self, tensor: str, change: Any) -> bool:
        """Return whether the runtime, given this adapter, would add `change` to the tensor."""
        a, b = (self.tensors.get(f"{tensor}.weight.lora_{half}") for half in "ab")
        if a is None or b is None or b.shape[-1] != a.shape[-2]:
            return False
        alpha = self.metadata.get("adapter.lora.alpha")
        return _equal(b @ a * (alpha / b.shape[-1] if alpha else 1), change)


def _equal(actual: Any, expected: Any) -> bool:
    import numpy as np

    return bool(actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4))


def weight(*shape: int) -> Any:
    """Return a random tensor of this `shape`, with the same values on every call."""
    import torch

    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@dataclass(frozen=True)
class Sample:
    """A minimal checkpoint for testing upstream. Without tokenizer.json, upstream skips the vocabulary."""

    files: Mapping[str, Any]  # by name: bytes, a text, or a JSON document
    tensors: Mapping[str, Any] = field(default_factory=dict)
    pairs: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # an adapter's A and B, by module
    hooks: Mapping[str, Hook] = field(default_factory=dict)  # to observe upstream, or to avoid another defect
    flags: tuple[str, ...] = ()  # for upstream's script

    def with_files(self, files: Mapping[str, Any]) -> Self:
        """Return a copy with `files` added or replaced. A value of None removes that file."""
        return replace(self, files=_merge(self.files, files))

    def with_json(self, name: str, /, **changes: Any) -> Self:
        return self.with_files({name: _merge(self.files.get(name, {}), changes)})

    def with_config(self, **changes: Any) -> Self:
        return self.with_json("config.json", **changes)

    def with_tensors(self, tensors: Mapping[str, Any]) -> Self:
        return replace(self, tensors=_merge(self.tensors, tensors))

    def with_hooks(self, hooks: Mapping[str, Hook | None]) -> Self:
        return replace(self, hooks=_merge(self.hooks, hooks))

    def renamed(self, rename: Callable[[str], str]) -> Self:
        return replace(self, tensors={rename(name): tensor for name, tensor in self.tensors.items()})

    def adapted(self, shapes: Mapping[str, tuple[int, ...]], **config: Any) -> Self:
        """Return a copy with a LoRA adapter, where `config` overrides the defaults of adapter_config.json.

        `shapes` maps each module to (rows, columns), or to (experts, rows, columns) for stacked experts.
        """
        pairs = {}
        for module, (*experts, rows, columns) in shapes.items():
            rank = RANK * (experts[0] if experts else 1)
            pairs[module] = (weight(rank, columns), weight(rows, rank))
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": list(shapes)} | config
        return replace(self, pairs=pairs).with_json("adapter_config.json", **config)

    def change(self, module: str, scale: float = ALPHA / RANK) -> Any:
        """Return the delta that peft adds to `module`'s weight: B @ A, times `scale`."""
        a, b = self.pairs[module]
        if len(a) == RANK:
            return b @ a * scale
        return b.reshape(len(b), RANK, -1).permute(2, 0, 1) @ a.reshape(-1, RANK, a.shape[1]) * scale

    def convert(self, upstream: Upstream, outtype: str = "f32") -> Result:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ExitStack() as stack:
            folder, output = Path(scratch, "model"), Path(scratch, "out.gguf")
            self._write(folder)
            stack.enter_context(upstream.undisturbed())
            hooks = {} if "tokenizer.json" in self.files else {"TextModel.prepare_metadata": _without_vocabulary}
            try:
                for target, hook in (*hooks.items(), *self.hooks.items()):
                    stack.enter_context(upstream.hook(target, hook))
                run_script(upstream, folder, [f"--outtype={outtype}", f"--outfile={output}", *self.flags])
                return _read(upstream, output)
            except (Exception, SystemExit) as error:
                return Result(failure=f"{type(error).__name__}: {first_line(error)}")

    def _write(self, folder: Path) -> None:
        from safetensors.torch import save

        files = dict(self.files)
        adapter = {
            f"base_model.model.{module}.lora_{half}.weight": tensor
            for module, pair in self.pairs.items()
            for half, tensor in zip("AB", pair, strict=True)
        }
        for name, tensors in (("model", self.tensors), ("adapter_model", adapter)):
            if tensors:
                files[f"{name}.safetensors"] = save({key: tensor.clone() for key, tensor in tensors.items()})
        for name, content in files.items():
            content = content if isinstance(content, (bytes, str)) else json.dumps(content)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def _merge(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in {**old, **changes}.items() if key not in changes or value is not None}


def _without_vocabulary(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    model.set_vocab = lambda: None
    original(*args, **kwargs)


def run_script(upstream: Upstream, folder: Path, options: list[str]) -> None:
    before = sys.argv, list(sys.path)  # the adapter's script adds to the path
    sys.argv = ["trial", str(folder), *options]
    try:
        if (folder / "adapter_config.json").exists():
            sys.argv.append(f"--base={folder}")
            runpy.run_path(str(upstream.root / "convert_lora_to_gguf.py"), run_name="__main__")
        else:
            upstream["convert_hf_to_gguf.main"]()
    finally:
        sys.argv, sys.path[:] = before


def _read(upstream: Upstream, path: Path) -> Result:
    reader = upstream["gguf.GGUFReader"](path)
    values = {key: entry.contents() for key, entry in reader.fields.items()}
    prefix = f"{values['general.architecture']}."
    metadata = {"{arch}." + k.removeprefix(prefix) if k.startswith(prefix) else k: v for k, v in values.items()}
    return Result(metadata, {tensor.name: tensor.data.copy() for tensor in reader.tensors})
