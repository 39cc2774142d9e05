"""GPTQ v1 lowers its zero points by subtracting from the packed word. Upstream raises each alone, so 0 goes wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside


def has_zero_points(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any(name.endswith(".qzeros") for name in checkpoint.tensors)


def restored(load: Callable[[], Any], bits: int) -> Any:
    """The sum wraps around, as the difference did."""
    words = load()
    return words + sum(1 << shift for shift in range(0, 8 * words.dtype.itemsize, bits))


def read_as_v2(original: Original, model: Any) -> None:
    config = model.hparams.get("quantization_config") or {}
    if config.get("quant_method") == config.get("checkpoint_format", "gptq") == "gptq":
        for name in (name for name in model.model_tensors if name.endswith(".qzeros")):
            model.model_tensors[name] = partial(restored, model.model_tensors[name], config["bits"])
        config["checkpoint_format"] = "gptq_v2"
    else:
        stand_aside()
    original()


def fixed(upstream: Upstream) -> bool:
    import torch

    width, whole = samples.WIDTH, partial(torch.full, dtype=torch.int32)
    parts = {
        "qweight": whole((width // 8, width), 0x11111111),
        "qzeros": whole((1, width // 8), -0x11111111),
        "scales": torch.ones(1, width),
        "g_idx": whole((width,), 0),
    }
    sample = samples.llama(quantization_config={"quant_method": "gptq", "bits": 4})
    sample = sample.with_tensors({f"model.layers.0.mlp.up_proj.{part}": each for part, each in parts.items()})
    written = sample.convert(upstream).tensors.get("blk.0.ffn_up.weight")
    return written is not None and bool((written == 1).all())


PATCH = Patch(status=Pending(), applies=has_zero_points, hooks={"ModelBase.dequant_model": read_as_v2}, fixed=fixed)
