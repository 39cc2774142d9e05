"""Refuses quantized checkpoints that can't be decoded correctly, judging by the config and the headers alone."""

from collections import defaultdict
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.quantization import SCALES, quantization_config, quantized_modules, upstream_reads
from portkit.checkpoint.quantization_options import METHODS, unknown_options
from portkit.checkpoint.schemes import FLOATS
from portkit.checks import Findings

ORIGINAL = "Convert the original checkpoint, or dequantize this one with the library that made it, and save it."


def check_quantization(checkpoint: Checkpoint, findings: Findings) -> None:
    findings.ran("quantization")
    modules, config = quantized_modules(checkpoint), quantization_config(checkpoint)
    is_quanto = any(name.endswith(".weight._scale") for name in checkpoint.tensors)  # it leaves config.json as it was
    method = "quanto" if is_quanto else config.get("quant_method")
    if method not in METHODS:
        example = f" ({next(iter(modules))})" if modules else ""
        message = f"The weights{example} are quantized with {method}, which portkit doesn't know. {ORIGINAL}"
        findings.refuse(message, "quantization")
        return
    if option := next(unknown_options(config), None):
        findings.refuse(
            f"quantization_config has {option}, which portkit's decoder for {method or 'MLX'} lacks. {ORIGINAL}",
            "quantization",
        )
        return
    if method == "bitnet" and _rounds_tied_head(checkpoint, config):
        findings.refuse(f"bitnet would round the tied head, but not the embeddings. {ORIGINAL}", "quantization")
    scales = [name for name in checkpoint.tensors if name.rpartition(".")[2] in SCALES]
    if scales and not config and "params.json" not in checkpoint.files:
        findings.refuse(
            f"{scales[0]} is a quantization scale, but config.json has no quantization_config and there is no "
            "hf_quant_config.json. Restore them from the quantizer's output.",
            "quantization",
        )
        return
    faults = defaultdict(list)
    decodes_all = not upstream_reads(checkpoint)
    for name, module in modules.items():
        if module.fault and (decodes_all or "pre_quant_scale" in module.parts):
            faults[module.fault].append(name)
        elif module.scheme == "other" and str(method).startswith("modelopt") and module.weight.dtype == "U8":
            faults[f"is packed as {config.get('quant_algo')}, which portkit doesn't know"].append(name)
    for name in (name.rpartition(".")[0] for name in scales):
        weight = checkpoint.tensors.get(f"{name}.weight_packed") or checkpoint.tensors.get(f"{name}.weight")
        if not weight:
            faults["has scales but no weight"].append(name)
        elif weight.dtype in FLOATS and method == "compressed-tensors":
            faults["has scales and a float weight, as one that was saved without save_compressed=True"].append(name)
    if method == "awq":  # these scales divide the next layer's input, and decoding a weight doesn't account for that
        scaled = (name.removesuffix(".scales") for name in checkpoint.tensors if name.endswith(".scales"))
        if activations := [name for name in scaled if name not in modules]:
            faults["is an activation that AWQ has scaled, which llama.cpp can't run"] = activations
    for fault, names in faults.items():
        more = f" (as do {len(names) - 1} more)" if len(names) > 1 else ""
        findings.refuse(
            f"{names[0]} {fault.replace('{}', names[0])}{more}. Download or quantize the checkpoint again, "
            "or convert the original one.",
            "quantization",
        )


def _rounds_tied_head(checkpoint: Checkpoint, config: dict[str, Any]) -> bool:
    """transformers leaves the head out by default, but not if the config has a list of its own."""
    left_out = config.get("modules_to_not_convert")
    is_online = config.get("quantization_mode") == "online"
    return is_online and not checkpoint.head and isinstance(left_out, list) and "lm_head" not in left_out
