"""Older commits don't detect weight-only or compressed-tensors NVFP4, so its tensors reach the write loop raw."""

from functools import partial
from typing import Any

from portkit.patching import Backport, InputError, Original, Patch, Upstream, current, has_nvfp4, quantized_modules

SCALES = (".weight_scale", ".weight_scale_2", ".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


def reciprocal(load: Any) -> Any:
    return 1.0 / current().upstream["LazyTorchTensor"].to_eager(load()).float()


def refuse_fp8(original: Original, model: Any) -> None:
    for name, module in quantized_modules(current().checkpoint).items():
        if module.scheme != "NVFP4":
            raise InputError(
                f"{name} is {module.scheme} in an NVFP4 checkpoint, a mix that this llama.cpp commit can't convert. "
                "Leave out --upstream: the pin can."
            )
    original()


def repack_first(original: Original, model: Any) -> None:
    """Repack the NVFP4 weights in dequant_model, which upstream calls just before its write loop."""
    tensors = model.model_tensors
    for name in list(tensors):
        if name.endswith(".weight_packed"):
            tensors[name.removesuffix("_packed")] = tensors.pop(name)
        elif name.endswith(".weight_global_scale"):
            tensors[name.replace("_global_scale", "_scale_2")] = partial(reciprocal, tensors.pop(name))
    model._is_nvfp4 = True
    model._generate_nvfp4_tensors()
    for name in [name for name in tensors if name.endswith(SCALES)]:
        del tensors[name]
    model.hparams.pop("quantization_config", None)  # nothing quantized is left
    original()


def fixed(upstream: Upstream) -> bool:
    config = {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"a": {"weights": {}}},
    }
    model = upstream.trial(
        "Qwen2Model", architectures=["Qwen2ForCausalLM"], num_hidden_layers=1, quantization_config=config
    )
    try:
        model.prepare_tensors()
    except NotImplementedError:
        return False
    return bool(model._is_nvfp4)


PATCH = Patch(
    status=Backport(),
    applies=has_nvfp4,
    hooks={"ModelBase.prepare_tensors": refuse_fp8, "ModelBase.dequant_model": repack_first},
    fixed=fixed,
)
