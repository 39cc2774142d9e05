"""Finds a checkpoint's quantized weights by their tensors, and gives a view of it in which they are floats."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from portkit.checkpoint.model import TEXT_CONFIGS, Checkpoint, TensorInfo
from portkit.checkpoint.quantization_options import METHODS
from portkit.checkpoint.schemes import FLOATS, OWN, RUN_TIME, WEIGHT_PARTS, Quantized, table

SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv")
SIDECAR = "hf_quant_config.json"
CONFIG_KEYS = ("quantization_config", "quantization")  # the second is MLX's
# Stacked experts are a parameter, not a module, so their parts are named by adding a suffix to its name.
# Some tools save gpt-oss's with `_blocks` once more before the suffix.
STACK = re.compile(r"(.*\.experts\.\w*?proj)(?:_blocks)??(\.[a-z].*|_blocks|_scale(?:s|_inv)?|_activation_scale|)")
UPSTREAM_LACKS = ("auto-round", "awq", "bitsandbytes", "fbgemm_fp8", "quark")  # methods that its converter refuses


def quantization_config(checkpoint: Checkpoint) -> dict[str, Any]:
    inline = checkpoint.settings.get("quantization_config") or {}
    inline = inline | {key: str(inline[key]).lower() for key in ("quant_method",) if inline.get(key)}
    sidecar = json.loads(checkpoint.texts.get(SIDECAR, "{}")).get("quantization")
    if isinstance(sidecar, dict):
        return {"quant_method": "modelopt", **sidecar, **inline}
    mlx_config = checkpoint.config.get("quantization")
    return dict(mlx_config if isinstance(mlx_config, dict) and "bits" in mlx_config else inline)


def _weight_and_part(name: str) -> tuple[str, str]:
    """Return the name of the weight that a tensor may belong to, and the name of the part."""
    if ".experts." in name and (match := STACK.fullmatch(name)) and not match[2].startswith((".weight", ".bias")):
        return match[1], f"weight{match[2]}"
    module, weight, rest = name.partition(".weight.")
    module, _, part = (module, "", weight[1:] + rest) if weight else name.rpartition(".")
    return f"{module}.weight", part


def quantized_modules(checkpoint: Checkpoint) -> dict[str, Quantized]:
    """Return the checkpoint's quantized weights by module name, each as an instance of its scheme."""
    config, modules = quantization_config(checkpoint), {}
    may_be_floats = config.get("quant_method") == "bitnet"
    if not may_be_floats and all(info.dtype in FLOATS for info in checkpoint.tensors.values()):
        return {}
    weights: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in checkpoint.tensors.items():
        weight, part = _weight_and_part(name)
        weights[weight][part] = info
    for name, parts in weights.items():
        stored = next((parts[part] for part in WEIGHT_PARTS if part in parts), None)
        is_float = stored is not None and stored.dtype in FLOATS and "weight.absmax" not in parts
        if stored and len(stored.shape) >= 2 and (may_be_floats or not is_float):
            candidates = (scheme(name, parts, config, checkpoint.architecture) for scheme in table())
            unknown = None if is_float else Quantized(name, parts, config, checkpoint.architecture)
            if module := next((each for each in candidates if each.is_claimed()), unknown):
                modules[name.removesuffix(".weight")] = module
    return modules


def has_nvfp4(checkpoint: Checkpoint) -> bool:
    return any(module.scheme == "NVFP4" for module in quantized_modules(checkpoint).values())


def _unquantized(checkpoint: Checkpoint, modules: dict[str, Quantized]) -> dict[str, TensorInfo]:
    """Return the tensors that are unrelated to quantization."""
    taken = {info.key for module in modules.values() for part, info in module.parts.items() if not part.endswith(OWN)}
    return {
        name: info
        for name, info in checkpoint.tensors.items()
        if info.key not in taken and (part := name.rpartition(".")[2]) not in SCALES and part not in RUN_TIME
    }


def decoded_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...] | None]:
    """Return each tensor's shape after dequantizing, or None where the headers don't determine it."""
    modules = quantized_modules(checkpoint)
    shapes = {module.name: module.shape for module in modules.values()}
    return shapes | {name: info.shape for name, info in _unquantized(checkpoint, modules).items()}


def can_decode(checkpoint: Checkpoint) -> bool:
    return None not in decoded_shapes(checkpoint).values()


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key in TEXT_CONFIGS and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in CONFIG_KEYS
    }


def decoded(checkpoint: Checkpoint) -> Checkpoint:
    """Return a view of the checkpoint that dequantizes weights on read. A weight that can't be decoded is kept."""
    modules = {name: module for name, module in quantized_modules(checkpoint).items() if module.shape}
    if not modules:
        return checkpoint
    floats = {
        each.name: TensorInfo(each.name, each.weight.file, each.dtype, each.shape or (), recipe=each)
        for each in modules.values()
    }
    return _without_settings(replace(checkpoint, tensors=_unquantized(checkpoint, modules) | floats, derived=True))


def _without_settings(checkpoint: Checkpoint) -> Checkpoint:
    files = {name: path for name, path in checkpoint.files.items() if name != SIDECAR}
    texts = {name: text for name, text in checkpoint.texts.items() if name != SIDECAR}
    return replace(checkpoint, files=files, texts=texts).with_config(without_quantization(checkpoint.config))


def stays_quantized(checkpoint: Checkpoint) -> bool:
    """Return whether upstream, going by the config alone, sees it as quantized and keeps some projections apart."""
    method = quantization_config(checkpoint).get("quant_method")
    return method in METHODS and method not in (None, "auto-round", "awq", "bitsandbytes")


def upstream_reads(checkpoint: Checkpoint, keeps_fp8: bool = False) -> bool:
    """Return whether upstream can be left to read every quantized weight: it either gets it right or fails."""
    modules = quantized_modules(checkpoint).values()
    return all(each.method not in UPSTREAM_LACKS and each.upstream_reads(keeps_fp8) for each in modules)


def _has_stale_config(checkpoint: Checkpoint) -> bool:
    """Return whether the config names a method though the weights are plain floats, as after a QLoRA is merged."""
    tensors, method = checkpoint.tensors, quantization_config(checkpoint).get("quant_method")
    if not tensors or not method or method not in METHODS or checkpoint.adapter or quantized_modules(checkpoint):
        return False
    return all(info.dtype in FLOATS or len(info.shape) < 2 for info in tensors.values()) and (
        _unquantized(checkpoint, {}) == tensors
    )


def for_upstream(checkpoint: Checkpoint, keeps_fp8: bool) -> Checkpoint:
    """Return the checkpoint unchanged if upstream can read every weight, and its dequantized view otherwise."""
    if _has_stale_config(checkpoint):
        plain = _without_settings(checkpoint)
    elif upstream_reads(checkpoint, keeps_fp8) or (plain := decoded(checkpoint)) is checkpoint:
        return checkpoint
    mark = {"quantization_config": {"quant_method": None}}
    return plain.with_config(plain.config | mark) if stays_quantized(checkpoint) else plain


def quantized_weights(checkpoint: Checkpoint) -> list[Quantized]:
    """Return the checkpoint's quantized weights, including those behind a dequantized view."""
    recipes = (getattr(info.recipe, "whole", info).recipe for info in checkpoint.tensors.values() if info.recipe)
    return [*quantized_modules(checkpoint).values(), *(each for each in recipes if isinstance(each, Quantized))]


def lossless_type(checkpoint: Checkpoint) -> str:
    """Return the smallest of upstream's output types that holds every matrix of the source exactly."""
    kinds = {info.dtype for name, info in checkpoint.tensors.items() if len(info.shape) > 1 and name.endswith("weight")}
    return kinds.pop().lower() if kinds in ({"BF16"}, {"F16"}) and not quantized_modules(checkpoint) else "f32"
