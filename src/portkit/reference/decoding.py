"""Decodes quantized checkpoints for the reference. It shares no code with the conversion, on purpose."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.quantization import Quantized, decoded_shapes, quantization_config, quantized_modules


def can_decode(checkpoint: Checkpoint) -> bool:
    """The shape of a weight is known exactly when its scheme is."""
    return None not in decoded_shapes(checkpoint).values()


def float_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    modules, config = quantized_modules(checkpoint), quantization_config(checkpoint)
    decoders = {"NVFP4": _nvfp4, "FP8": _fp8, "GPTQ": _gptq}
    for name in decoded_shapes(checkpoint):
        if module := modules.get(name.removesuffix(".weight")):
            yield name, decoders[module.scheme](module, config)
        else:
            yield name, tensors.load(checkpoint.tensors[name])


def _part(module: Quantized, name: str) -> Any:
    return tensors.load(module.parts[name])


def _nvfp4(module: Quantized, config: dict[str, Any]) -> Any:
    """From the E2M1 bit fields: a sign, two bits of exponent and one of mantissa."""
    packed = tensors.load(module.weight).numpy()
    codes = np.unpackbits(packed, axis=1, bitorder="little").reshape(len(packed), -1, 4).astype(np.float32)
    mantissa, exponent, sign = codes[..., 0], codes[..., 1] + 2 * codes[..., 2], 1 - 2 * codes[..., 3]
    values = torch.from_numpy(sign * np.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2 ** (exponent - 1)))
    overall = (
        _part(module, "weight_scale_2")
        if "weight_scale_2" in module.parts
        else 1 / _part(module, "weight_global_scale")
    )
    return values * (_part(module, "weight_scale").float() * overall.float().reshape(())).repeat_interleave(16, dim=1)


def _fp8(module: Quantized, config: dict[str, Any]) -> Any:
    weight = tensors.load(module.weight).float()
    name = next((name for name in ("weight_scale", "weight_scale_inv") if name in module.parts), None)
    if name is None:
        return weight
    scale = _part(module, name)
    scale = torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
    if scale.ndim == 2 * weight.ndim:
        scale = scale.reshape(scale.shape[::2])
    scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    schemes = (group.get("weights") or {} for group in (config.get("config_groups") or {}).values())
    stated = next(filter(None, (scheme.get("block_structure") for scheme in schemes)), None)
    blocks = config.get("weight_block_size") or stated or ()
    for axis in range(-weight.ndim, 0):
        if (count := scale.shape[axis]) not in (1, length := weight.shape[axis]):
            fits = len(blocks) >= -axis and -(-length // blocks[axis]) == count  # another group's may differ
            block = blocks[axis] if fits else -(-length // count)
            scale = scale.index_select(axis, torch.arange(length) // block)
    return weight * scale


def _gptq(module: Quantized, config: dict[str, Any]) -> Any:
    bits = config["bits"]

    def unpack(words: Any) -> Any:
        digits = np.unpackbits(words.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
        return torch.from_numpy(digits.reshape(len(words), -1, bits) @ (1 << np.arange(bits)))

    words = _part(module, "qzeros").contiguous()
    if config.get("checkpoint_format", "gptq") == "gptq":  # v1 holds each word less a 1 in every field
        words = words + (2 ** (8 * words.element_size()) - 1) // (2**bits - 1)
    levels, zeros, group = unpack(_part(module, "qweight").T), unpack(words), _part(module, "g_idx").long()
    return (levels - zeros[group].T) * _part(module, "scales").float()[group].T
