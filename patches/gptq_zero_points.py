"""GPTQ v1 decrements its zero points as one packed word, but upstream increments each alone, so 0 decodes wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside


def has_zero_points(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any(name.endswith(".qzeros") for name in checkpoint.tensors)


def restore_zero_points(load: Callable[[], Any], bits: int) -> Any:
    """Add 1 to every zero point by adding to the packed word, which wraps around as GPTQ's subtraction did."""
    words = load()
    return words + sum(1 << shift for shift in range(0, 8 * words.dtype.itemsize, bits))


def read_as_v2(original: Original, model: Any) -> None:
    config = model.hparams.get("quantization_config") or {}
    if config.get("quant_method") == config.get("checkpoint_format", "gptq") == "gptq":
        for name in (name for name in model.model_tensors if name.endswith(".qzeros")):
            model.model_tensors[name] = partial(restore_zero_points, model.model_tensors[name], config["bits"])
        config["checkpoint_format"] = "gptq_v2"
    else:
        stand_aside()
    original()


def fixed(upstream: Upstream) -> bool:
    import torch

    width, full_int32 = samples.WIDTH, partial(torch.full, dtype=torch.int32)
    parts = {
        "qweight": full_int32((width // 8, width), 0x11111111),
        "qzeros": full_int32((1, width // 8), -0x11111111),
        "scales": torch.ones(1, width),
        "g_idx": full_int32((width,), 0),
    }
    sample = samples.llama(quantization_config={"quant_method": "gptq", "bits": 4})
    sample = sample.with_tensors({f"model.layers.0.mlp.up_proj.{part}": each for part, each in parts.items()})
    written = sample.convert(upstream).tensors.get("blk.0.ffn_up.weight")
    return written is not None and bool((written == 1).all())


PATCH = Patch(status=Pending(), applies=has_zero_points, hooks={"ModelBase.dequant_model": read_as_v2}, fixed=fixed)
