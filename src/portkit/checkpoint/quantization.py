"""Finds a checkpoint's quantized weights by their tensors, and gives a view of it in which they are floats."""

import json
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

from portkit.checkpoint.model import TEXT_CONFIGS, Checkpoint, TensorInfo
from portkit.checkpoint.schemes import FLOATS, OWN, RUN_TIME, Quantized, table

SCALES = ("weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv")
SIDECAR = "hf_quant_config.json"
CONFIG_KEYS = ("quantization_config", "quantization")  # the second is MLX's
# Stacked experts are a parameter, not a module, so their parts are named by adding a suffix to its name.
STACK = re.compile(r"(.*\.experts\.\w*?proj)(\.[a-z].*|_scale(?:_inv)?|_activation_scale|)")
UNKNOWN_METHODS = ("aqlm", "eetq", "exl2", "exl3", "higgs", "hqq", "quanto", "spqr", "torchao", "vptq")
AS_IF_FLOAT = (None, "bitsandbytes", "awq", *UNKNOWN_METHODS)  # upstream only ever sees these as floats


def quantization_config(checkpoint: Checkpoint) -> dict[str, Any]:
    inline = checkpoint.settings.get("quantization_config") or {}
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
    if all(info.dtype in FLOATS for info in checkpoint.tensors.values()):
        return {}
    weights: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for name, info in checkpoint.tensors.items():
        weight, part = _weight_and_part(name)
        weights[weight][part] = info
    config, modules = quantization_config(checkpoint), {}
    for name, parts in weights.items():
        stored = parts.get("weight_packed") or parts.get("qweight") or parts.get("weight")
        if stored and len(stored.shape) >= 2 and (stored.dtype not in FLOATS or "weight.absmax" in parts):
            candidates = (scheme(name, parts, config) for scheme in table())
            unknown = Quantized(name, parts, config)
            modules[name.removesuffix(".weight")] = next((each for each in candidates if each.is_claimed()), unknown)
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
    for name, info in _unquantized(checkpoint, modules).items():
        stem = name.removesuffix("_blocks").removesuffix("_scales")
        shapes |= {stem: None} if f"{stem}_blocks" in checkpoint.tensors else {name: info.shape}  # MXFP4
    return shapes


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
    files = {name: path for name, path in checkpoint.files.items() if name != SIDECAR}
    texts = {name: text for name, text in checkpoint.texts.items() if name != SIDECAR}
    plain = replace(
        checkpoint, tensors=_unquantized(checkpoint, modules) | floats, files=files, texts=texts, derived=True
    )
    return plain.with_config(without_quantization(checkpoint.config))


def stays_quantized(checkpoint: Checkpoint) -> bool:
    """Return whether upstream, going by the config alone, sees it as quantized and keeps some projections apart."""
    return quantization_config(checkpoint).get("quant_method") not in AS_IF_FLOAT


def for_upstream(checkpoint: Checkpoint, keeps_fp8: bool) -> Checkpoint:
    """Return the checkpoint unchanged if upstream can read every weight, and its dequantized view otherwise."""
    if all(module.upstream_reads(keeps_fp8) for module in quantized_modules(checkpoint).values()):
        return checkpoint
    plain, mark = decoded(checkpoint), {"quantization_config": {"quant_method": None}}
    return plain.with_config(plain.config | mark) if plain.derived and stays_quantized(checkpoint) else plain


def quantized_weights(checkpoint: Checkpoint) -> list[Quantized]:
    """Return the checkpoint's quantized weights, including those behind a dequantized view."""
    recipes = (getattr(info.recipe, "whole", info).recipe for info in checkpoint.tensors.values() if info.recipe)
    return [*quantized_modules(checkpoint).values(), *(each for each in recipes if isinstance(each, Quantized))]


def lossless_type(checkpoint: Checkpoint) -> str:
    """Return the smallest of upstream's output types that holds every matrix of the source exactly."""
    kinds = {info.dtype for name, info in checkpoint.tensors.items() if len(info.shape) > 1 and name.endswith("weight")}
    return kinds.pop().lower() if kinds in ({"BF16"}, {"F16"}) and not quantized_modules(checkpoint) else "f32"
