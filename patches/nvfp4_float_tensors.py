"""Upstream keeps every NVFP4 weight packed, even where the runtime has no scale for it or a row doesn't fill a block.

Routers, embeddings, draft layers, odd row lengths and weights that need reordering are decoded to float, exactly, and
then converted like any other.
"""

import copy
import re
from functools import partial
from typing import Any

from portkit.patching import (
    Original,
    Patch,
    Pending,
    Sample,
    Upstream,
    current,
    has_nvfp4,
    is_draft,
    samples,
    stand_aside,
)

# The modules for which the runtime loads a scale.
SCALED = re.compile(r"(.*\.)?([qkvo]_proj|(gate|up|down|in|out)_proj|in_proj_(qkv|z|a|b)|w[123])")
PARTS = (
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_global_scale",
    "input_scale",
    "input_global_scale",
)
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
BLOCK = 64
HEAD_SCALE = 'LLM_TENSOR_OUTPUT, "scale"'  # older runtimes don't load one


def decode(packed: Any, scale: Any, global_scale: Any, inverted: bool) -> Any:
    import torch

    codes = torch.stack([packed & 15, packed >> 4], dim=-1).reshape(*scale.shape, 16)
    step = scale.float() * (1 / global_scale.float() if inverted else global_scale.float()).reshape(())
    return (torch.tensor(E2M1)[codes.int()] * step[..., None]).flatten(-2)


def load_decoded(parts: dict[str, Any]) -> Any:
    import torch

    lazy, inverted = current().upstream["LazyTorchTensor"], "weight_global_scale" in parts
    packed = parts["weight_packed" if "weight_packed" in parts else "weight"]()
    arguments = (
        packed,
        parts["weight_scale"](),
        parts["weight_global_scale" if inverted else "weight_scale_2"](),
        inverted,
    )
    if not isinstance(packed, lazy):
        return decode(*arguments)
    meta = lazy.meta_with_dtype_and_shape(torch.float32, (packed.shape[0], 2 * packed.shape[1]))
    return lazy(meta=meta, args=arguments, func=decode)


def is_transformed(model: Any, module: str, shape: tuple[int, int]) -> bool:
    """Return whether upstream would transform this weight if it were float. Its NVFP4 path skips that step."""
    import torch

    upstream = current().upstream
    own_repacking = type(model)._repack_nvfp4 is not upstream["ModelBase"]._repack_nvfp4
    # Linear attention is reordered while packed, by upstream or by the backport, and so are Llama's q and k.
    if ".experts." in module or ".linear_attn." in module or (own_repacking and module.endswith(("q_proj", "k_proj"))):
        return False
    lazy, model_copy = upstream["LazyTorchTensor"], copy.copy(model)
    model_copy.fuse_qkv = False
    weight = lazy(meta=lazy.meta_with_dtype_and_shape(torch.float32, shape), func=lambda: torch.zeros(shape))
    layer = next((int(part) for part in module.split(".") if part.isdecimal()), None)
    results = [tensor for _, tensor in model_copy.modify_tensors(weight, f"{module}.weight", layer)]
    return len(results) != 1 or results[0] is not weight


def must_decode(model: Any, module: str, shape: tuple[int, int]) -> bool:
    scaled_head = module == "lm_head" and HEAD_SCALE in current().upstream.runtime_source("src/llama-model.cpp")
    scaled = SCALED.fullmatch(module) or scaled_head
    return bool(is_draft(model, module) or shape[1] % BLOCK or not scaled or is_transformed(model, module, shape))


def decode_first(original: Original, model: Any) -> None:
    import torch

    tensors, shapes, floats = model.model_tensors, {}, []
    for name in tensors:
        module, _, part = name.rpartition(".")
        if part in PARTS[:2]:
            weight = tensors[name]()
            if weight.dtype == torch.uint8 and weight.ndim == 2 and f"{module}.weight_scale" in tensors:
                shapes[module] = (weight.shape[0], 2 * weight.shape[1])
            else:
                floats.append(module)

    def group(module: str) -> str:  # a layer's experts are stacked, so all or none of them are decoded
        return re.sub(r"(\.experts)\.\d+\..*", r"\1", module)

    chosen = {group(module) for module in floats} | {group(m) for m in shapes if must_decode(model, m, shapes[m])}
    modules = [module for module in shapes if group(module) in chosen]
    for module in modules:
        parts = {part: tensors.pop(f"{module}.{part}") for part in PARTS if f"{module}.{part}" in tensors}
        tensors[f"{module}.weight"] = partial(load_decoded, parts)
    if not modules:
        stand_aside()
    original()


def fixed(upstream: Upstream) -> bool:
    def decodes(sample: Sample, module: str, columns: int = BLOCK) -> bool:
        packed = samples.packed(sample, module, columns=columns)
        weights, scale, global_scale = (packed.tensors[f"{module}.weight{part}"] for part in ("", "_scale", "_scale_2"))
        as_float = sample.with_tensors({f"{module}.weight": decode(weights, scale, global_scale, False)})
        return packed.convert(upstream).has_tensors_of(as_float.convert(upstream))

    return (
        decodes(samples.nemotron_h(), "backbone.layers.1.mixer.gate")
        and decodes(samples.llama(), "model.embed_tokens")
        and decodes(samples.nemotron_h(num_nextn_predict_layers=1), "mtp.layers.0.mixer.q_proj")
        and decodes(samples.llama(), "model.layers.0.mlp.down_proj", columns=48)
        and decodes(samples.family("OlmoForCausalLM"), "model.layers.0.self_attn.q_proj")  # which is reordered
        and decodes(samples.nemotron_h(), "backbone.layers.1.mixer.experts.0.up_proj")  # among float experts
    )


PATCH = Patch(status=Pending(), applies=has_nvfp4, hooks={"ModelBase.prepare_tensors": decode_first}, fixed=fixed)
