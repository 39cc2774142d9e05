"""Presents a model or an adapter saved by mlx-lm in the layout of transformers and peft."""

import re
from dataclasses import dataclass, replace
from typing import Any

from portkit.checkpoint.model import Checkpoint, Read, TensorInfo
from portkit.checkpoint.quantization import decoded
from portkit.errors import InputError, list_some
from portkit.upstream import quirks

ADAPTER = "adapters.safetensors"
STACK = re.compile(r"(.*)\.switch_mlp\.(\w+)\.weight")
KERNELS = ("conv1d.weight", "conv.weight")
PAIR = re.compile(r"(.*)\.lora_([ab])")
FUSE = "Fuse it with `mlx_lm.fuse --dequantize`, and convert the fused model."


@dataclass(frozen=True)
class Part:
    """One expert's matrix within a stack of experts, beginning at the row `first`."""

    whole: TensorInfo
    first: int

    def rows(self, read: Read, start: int, stop: int) -> Any:
        return read(self.whole, slice(self.first + start, self.first + stop))


@dataclass(frozen=True)
class LessOne:
    norm: TensorInfo

    def rows(self, read: Read, start: int, stop: int) -> Any:
        return read(self.norm, slice(start, stop)) - 1


@dataclass(frozen=True)
class Transposed:
    matrix: TensorInfo

    def rows(self, read: Read, start: int, stop: int) -> Any:
        return read(self.matrix, columns=slice(start, stop)).T


def _is_channels_last(name: str, info: TensorInfo) -> bool:
    """Return whether this is a depthwise convolution kernel in MLX's layout, with its one channel last."""
    return name.endswith(KERNELS) and len(info.shape) == 3 and info.shape[2] == 1 < info.shape[1]


def in_transformers_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Undo mlx-lm's changes to a model. Most families have none; in some, values change as well as the layout."""
    saved = {name: info for name, info in checkpoint.tensors.items() if info.by_mlx}
    moved = [name for name, info in saved.items() if ".switch_mlp." in name or _is_channels_last(name, info)]
    if not moved:
        return checkpoint
    if (family := checkpoint.model_type.removesuffix("_text")) not in quirks.MLX_LAYOUTS:
        raise InputError(
            f"MLX lays {list_some(moved, 1)} out in its own way, and portkit can't undo that for {family}. "
            "Convert the checkpoint that this one was made from."
        )
    plain, renames, tensors = decoded(checkpoint), quirks.MLX_LAYOUTS[family], {}
    for name, info in plain.tensors.items():
        if (match := STACK.fullmatch(name)) and len(info.shape) == 3:
            for expert in range(info.shape[0]):
                key = f"{match[1]}.experts.{expert}.{renames.get(match[2], match[2])}.weight"
                tensors[key] = TensorInfo(
                    key, info.file, info.dtype, info.shape[1:], recipe=Part(info, expert * info.shape[1])
                )
        elif _is_channels_last(name, info):
            tensors[name] = replace(info, shape=(info.shape[0], 1, info.shape[1]))
        elif family in quirks.MLX_ADDS_ONE and quirks.MLX_NORMS.search(name):
            tensors[name] = TensorInfo(name, info.file, "F32", info.shape, recipe=LessOne(info))
        else:
            tensors[name] = info
    return replace(plain, tensors=tensors, derived=True)


def as_peft(config: dict[str, Any], saved: dict[str, TensorInfo]) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    """Convert an mlx-lm adapter to peft's form. mlx-lm transposes its pairs, and doesn't divide the scale by rank."""
    if (method := config.get("fine_tune_type", "lora")) != "lora":
        raise InputError(f"This mlx-lm adapter has fine_tune_type = {method}, and portkit reads only lora. {FUSE}")
    match config.get("lora_parameters"):
        case {"rank": int(rank), "scale": int(scale) | float(scale)} if rank > 0 and scale > 0:
            pass
        case _:
            raise InputError("adapter_config.json: lora_parameters must have a positive rank and scale. Fix it.")
    tensors, modules = {}, set()
    for name, info in saved.items():
        match = PAIR.fullmatch(name)
        if not match or len(info.shape) != 2 or "embed" in name:
            raise InputError(f"Of an mlx-lm adapter portkit reads only pairs on linear layers, and not {name}. {FUSE}")
        module = re.sub(r"^language_model\.model\.", "model.language_model.", match[1]).removeprefix("language_model.")
        key = f"base_model.model.{module}.lora_{match[2].upper()}.weight"
        tensors[key] = TensorInfo(key, info.file, info.dtype, info.shape[::-1], recipe=Transposed(info))
        modules.add(module)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank, "target_modules": sorted(modules)}
    return settings | {"base_model_name_or_path": config.get("model")}, tensors
