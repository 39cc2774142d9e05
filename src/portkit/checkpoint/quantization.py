"""Recognises quantized weights by their tensors, whatever the config says."""

import json
from dataclasses import dataclass
from typing import Any

from portkit.checkpoint.model import Checkpoint, TensorInfo

SCALES = (
    "weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv", "input_scale", "input_global_scale",
    "activation_scale", "k_scale", "v_scale",
)  # fmt: skip
OTHER_PARTS = ("qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_shape", "weight_zero_point")


@dataclass(frozen=True)
class Quantized:
    """One quantized linear layer."""

    scheme: str  # NVFP4, FP8, GPTQ or other
    weight: TensorInfo
    parts: dict[str, TensorInfo]  # every tensor of the module, by the last part of its name

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape that it decodes to, where the headers tell."""
        if self.scheme == "NVFP4":
            return self.weight.shape[0], 2 * self.weight.shape[1]
        if self.scheme == "GPTQ" and "g_idx" in self.parts:
            return self.weight.shape[-1], self.parts["g_idx"].count
        return self.weight.shape if self.scheme == "FP8" else None


def quantization_config(checkpoint: Checkpoint) -> dict[str, Any]:
    inline = checkpoint.settings.get("quantization_config") or {}
    sidecar = json.loads(checkpoint.texts.get("hf_quant_config.json", "{}")).get("quantization")
    return {"quant_method": "modelopt", **sidecar, **inline} if isinstance(sidecar, dict) else dict(inline)


def quantized_modules(checkpoint: Checkpoint) -> dict[str, Quantized]:
    modules: dict[str, dict[str, TensorInfo]] = {}
    for name, tensor in checkpoint.tensors.items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    config = quantization_config(checkpoint)
    declared = "nvfp4" in json.dumps(config).lower()
    found = {}
    for module, parts in modules.items():
        weight = parts.get("weight") or parts.get("weight_packed") or parts.get("qweight")
        if weight is None or len(weight.shape) < 2 or weight.dtype in ("F64", "F32", "F16", "BF16"):
            continue
        block_scale = parts["weight_scale"].dtype if "weight_scale" in parts else None
        nvfp4 = block_scale == "F8_E4M3" or declared or {"weight_scale_2", "weight_global_scale"} & set(parts)
        if weight.dtype == "U8" and len(weight.shape) == 2 and nvfp4:
            scheme = "NVFP4"
        elif weight.dtype.startswith("F8"):
            scheme = "FP8"
        else:
            scheme = "GPTQ" if "qweight" in parts and config.get("quant_method") == "gptq" else "other"
        found[module] = Quantized(scheme, weight, parts)
    return found


def has_nvfp4(checkpoint: Checkpoint) -> bool:
    return any(module.scheme == "NVFP4" for module in quantized_modules(checkpoint).values())


def decoded_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...] | None]:
    """The tensors that the checkpoint would have as floats. None stands for a shape that the headers don't tell."""
    modules = quantized_modules(checkpoint)
    shapes: dict[str, tuple[int, ...] | None] = {f"{name}.weight": module.shape for name, module in modules.items()}
    for name, tensor in checkpoint.tensors.items():
        module, _, part = name.rpartition(".")
        if (stem := name.removesuffix("_blocks").removesuffix("_scales")) + "_blocks" in checkpoint.tensors:  # MXFP4
            shapes[stem] = None
        elif part == "bias" if module in modules else part not in SCALES:
            shapes[name] = tensor.shape
    return shapes


def lossless_type(checkpoint: Checkpoint) -> str:
    """The smallest of upstream's types that holds every matrix of the source exactly."""
    kinds = {info.dtype for name, info in checkpoint.tensors.items() if len(info.shape) > 1 and name.endswith("weight")}
    return kinds.pop().lower() if kinds in ({"BF16"}, {"F16"}) and not quantized_modules(checkpoint) else "f32"
