"""peft stores one LoRA pair for all routed experts, but upstream needs a pair for each expert and projection."""

import re
from collections import defaultdict
from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, current, editing_adapter, pairs, samples

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.lora_([AB])\.weight")


def adapts_experts(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.adapter and any(".experts." in name for name in checkpoint.adapter.tensors))


def projections(stack: str) -> list[str]:
    return ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]


def split_per_expert(tensors: dict[str, Any]) -> dict[str, Any]:
    from portkit.patching.reference import expert_parameter, short, skeleton

    checkpoint = current().checkpoint
    assert checkpoint.adapter
    if (model := skeleton(checkpoint)) is None:
        return tensors
    for module, pair in pairs(checkpoint.adapter).items():
        if parameter := expert_parameter(checkpoint.adapter, module, model):
            (count, rows, columns), names = parameter[1].shape, projections(parameter[0])
            a, b = tensors.pop(pair["A"]).reshape(count, -1, columns), tensors.pop(pair["B"]).reshape(rows, -1, count)
            for expert in range(count):
                for name, part in zip(names, b[:, :, expert].chunk(len(names)), strict=True):
                    prefix = f"base_model.model.{module.replace('.base_layer', '')}.{expert}.{name}"
                    tensors[f"{prefix}.lora_A.weight"], tensors[f"{prefix}.lora_B.weight"] = a[expert], part

    # Upstream stacks a layer's experts once it has them all, so whatever is not adapted gets a pair of zeros.
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for match in filter(None, map(EXPERT.fullmatch, list(tensors))):
        if match[4] == "A":
            layers[match[1]][match[3]] = tensors[match[0]]
    modules = {short(name): module for name, module in model.named_modules()}
    for layer, adapted in layers.items():
        stacks = modules[short(layer)].named_parameters(recurse=False) if short(layer) in modules else ()
        for stack, (count, rows, columns) in ((name, value.shape) for name, value in stacks if value.ndim == 3):
            for name in projections(stack):
                template = adapted.get(name, next(iter(adapted.values())))
                shapes = {"A": (len(template), columns), "B": (rows // len(projections(stack)), len(template))}
                for expert in range(count):
                    for half, shape in shapes.items():
                        tensors.setdefault(f"{layer}.{expert}.{name}.lora_{half}.weight", template.new_zeros(shape))
    return tensors


def fixed(upstream: Upstream) -> bool:
    import torch

    count, width = samples.EXPERTS, samples.WIDTH
    mixer, mlp = "model.layers.1.mixer.experts", "model.layers.0.mlp.experts"
    stack = samples.nemotron_h().adapted({mixer: (count, width, width)}, target_parameters=["experts.up_proj"])
    if not stack.convert(upstream).adds("blk.1.ffn_up_exps", stack.change(mixer)):
        return False
    qwen = samples.family("Qwen3MoeForCausalLM", model_type="qwen3_moe", num_experts=count, moe_intermediate_size=width)
    both = qwen.adapted(
        {f"{mlp}.base_layer": (count, 2 * width, width), mlp: (count, width, width)},
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    changes = (*both.change(f"{mlp}.base_layer").chunk(2, 1), both.change(mlp))
    one = qwen.adapted({f"{mlp}.0.up_proj": (width, width)})
    first_only = torch.stack([one.change(f"{mlp}.0.up_proj"), torch.zeros(width, width)])
    names = [f"blk.0.ffn_{name}_exps" for name in ("gate", "up", "down")]
    return all(map(both.convert(upstream).adds, names, changes)) and one.convert(upstream).adds(names[1], first_only)


PATCH = Patch(
    status=Pending(),
    applies=adapts_experts,
    hooks=editing_adapter(split_per_expert),
    fixed=fixed,
    after=["lora_alpha"],  # which looks for the pairs under their saved names
)
