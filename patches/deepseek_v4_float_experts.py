"""Upstream reads DeepSeek V4's experts only as MXFP4, and transformers saves a fine-tune's as floats."""

import re
from collections.abc import Iterator
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside, weight

EXPERT = re.compile(r"layers\.(\d+)\.ffn\.experts\.(\d+)\.(w[123])\.weight")
STACKS = {"w1": "ffn_gate_exps", "w2": "ffn_down_exps", "w3": "ffn_up_exps"}


def has_float_experts(checkpoint: Checkpoint) -> bool:
    experts = (info for name, info in checkpoint.tensors.items() if EXPERT.search(name))
    return checkpoint.architecture == "DeepseekV4ForCausalLM" and any("F" in info.dtype for info in experts)


def leave_unpacked(original: Original, model: Any, bid: int, proj: str, tensor_key: Any) -> list[str]:
    return []


def stack_experts(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Iterator[tuple[str, Any]]:
    import torch

    if not (match := EXPERT.fullmatch(name)):
        yield from original(data, name, bid)
        return
    experts = vars(model).setdefault("float_experts", {}).setdefault((bid, match[3]), {})
    experts[int(match[2])] = data
    if len(experts) == model.hparams["n_routed_experts"]:
        yield f"blk.{bid}.{STACKS[match[3]]}.weight", torch.stack([experts.pop(key) for key in sorted(experts)])


def follow_outtype(original: Original, model: Any, name: str, new_name: str, bid: int | None, n_dims: int) -> Any:
    """Upstream keeps each tensor's stored type, which suits only the few floats of the published checkpoint."""
    if n_dims > 1 and not re.search(r"hc_|_ape\b", new_name):
        return False
    stand_aside()
    return original(name, new_name, bid, n_dims)


def keep_file_type(original: Original, model: Any) -> None:
    file_type = model.ftype
    original()
    model.ftype, model._is_mxfp4 = file_type, False


def fixed(upstream: Upstream) -> bool:
    experts = {
        f"layers.0.ffn.experts.{expert}.{part}.weight": weight(samples.WIDTH, samples.WIDTH)
        for expert in range(samples.EXPERTS)
        for part in STACKS
    }
    settings = {"num_hash_layers": 0, "compress_ratios": [0], "n_routed_experts": samples.EXPERTS}
    sample = samples.family("DeepseekV4ForCausalLM", model_type="deepseek_v4", num_hidden_layers=1, **settings)
    return "blk.0.ffn_up_exps.weight" in sample.with_tensors(experts).convert(upstream).tensors


PATCH = Patch(
    status=Pending(),
    applies=has_float_experts,
    hooks={
        "DeepseekV4Model._write_mxfp4_expert_tensor": leave_unpacked,
        "DeepseekV4Model.modify_tensors": stack_experts,
        "DeepseekV4Model.tensor_force_quant": follow_outtype,
        "DeepseekV4Model.prepare_tensors": keep_file_type,
    },
    fixed=fixed,
)
