"""With `--outtype auto`, upstream keeps a draft (MTP) layer in FP8, and the runtime then fails on its scales.

This patch hides such layers from the step that keeps FP8, so the next step dequantizes them to float.
"""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Sample, Upstream, is_draft, samples, weight


def has_fp8_draft(checkpoint: Checkpoint) -> bool:
    return any(
        "mtp." in name and info.dtype == "F8_E4M3"
        for name, info in checkpoint.tensors.items()
        if name.endswith(".weight")
    )


def hide_draft(original: Original, model: Any) -> None:
    tensors = model.model_tensors
    hidden = {name: tensors.pop(name) for name in list(tensors) if is_draft(model, name)}
    original()
    tensors.update(hidden)


def fixed(upstream: Upstream) -> bool:
    import torch

    if not hasattr(upstream["gguf.GGMLQuantizationType"], "F8_E4M3"):  # older commits keep no FP8 at all
        return True

    def decodes(base: Sample, module: str) -> bool:
        stored = weight(samples.WIDTH, samples.WIDTH).to(torch.float8_e4m3fn)
        fp8 = base.with_tensors({f"{module}.weight": stored, f"{module}.weight_scale": torch.tensor(0.5)})
        fp8 = fp8.with_config(quantization_config={"quant_method": "modelopt", "quant_algo": "FP8"})
        as_float = base.with_tensors({f"{module}.weight": stored.float() * 0.5})
        return fp8.convert(upstream, "auto").has_tensors_of(as_float.convert(upstream, "auto"))

    qwen, nemotron = samples.qwen3_5(), samples.nemotron_h(num_nextn_predict_layers=1)
    return decodes(qwen, "mtp.layers.0.mlp.up_proj") and decodes(nemotron, "mtp.layers.0.mixer.q_proj")


PATCH = Patch(
    status=Pending(), applies=has_fp8_draft, hooks={"ModelBase._prepare_fp8_e4m3_tensors": hide_draft}, fixed=fixed
)
