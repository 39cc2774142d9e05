"""Checks that a LoRA adapter's modules, shapes and ranks fit its base model. For workers only."""

import re
from functools import lru_cache
from typing import Any

from portkit.checkpoint import Adapter, Checkpoint, tensors
from portkit.checkpoint.adapter import MERGE, pairs
from portkit.checkpoint.model import OTHER_TOWERS
from portkit.checkpoint.patterns import Patterns
from portkit.checks import Findings
from portkit.errors import list_some
from portkit.reference import modeling
from portkit.reference.modeling import short


@lru_cache(maxsize=1)
def _modules(model: Any) -> dict[str, tuple[str, Any]]:
    return {short(name): (name, module) for name, module in reversed(list(model.named_modules()))}


def expert_parameter(adapter: Adapter, module: str, model: Any) -> tuple[str, Any] | None:
    """Return the name and value of the stacked expert parameter that a `target_parameters` pair adapts, or None.

    `module` is the pair's name in `adapter`, and `model` is the base in transformers. peft wraps the module once for
    each targeted parameter, so the number of `base_layer`s in the name tells which one it is.
    """
    targets = adapter.config.get("target_parameters") or ()
    owner, layer = _modules(model).get(short(module), ("", None))
    stacks = [
        (name, value)
        for name, value in (layer.named_parameters(recurse=False) if layer is not None else ())
        if value.ndim == 3 and any(f".{owner}.{name}".endswith(f".{target}") for target in targets)
    ]
    depth = module.count(".base_layer")
    return stacks[-1 - depth] if depth < len(stacks) else None


def pattern_keys(checkpoint: Checkpoint) -> dict[str, str]:
    """Map each module that `checkpoint`'s adapter adapts to the name that peft matches with rank and alpha patterns."""
    assert checkpoint.adapter is not None
    keys = {name: name for name in pairs(checkpoint.adapter)}
    if checkpoint.adapter.config.get("target_parameters") and (model := modeling.skeleton(checkpoint)):
        for name in keys:
            if stack := expert_parameter(checkpoint.adapter, name, model):
                keys[name] = f"{name.replace('.base_layer', '')}.{stack[0]}"
    return keys


def check_fit(checkpoint: Checkpoint, findings: Findings) -> None:
    adapter = checkpoint.adapter
    assert adapter is not None
    loras = pairs(adapter)
    # For an embedding it is A that starts at zero.
    nonzero = [
        name for name, pair in loras.items() if not any(tensors.is_zero(adapter.tensors[n]) for n in pair.values())
    ]
    if not nonzero:
        findings.warn("Every lora_B is all zero, so this adapter changes nothing. Was it saved before training?")
    if towers := [name for name in nonzero if OTHER_TOWERS.search(name)]:
        findings.refuse(
            f"llama.cpp applies adapters to the language model only, not to {list_some(towers, 1)}. {MERGE}", "targets"
        )
    _check_saved_layers(checkpoint, adapter, findings)
    if (model := modeling.skeleton(checkpoint)) is None:
        reason = f"transformers can't build {checkpoint.architecture}, so the adapter's shapes were not checked."
        findings.warn(reason)
        findings.not_run(reason, "shapes")
    findings.ran("shapes")
    stored = {short(name): info.shape for name, info in checkpoint.tensors.items()}
    modules = {short(name): module for name, module in model.named_modules()} if model else {}
    input_and_head = (model.get_input_embeddings(), model.get_output_embeddings()) if model else (None, None)
    misfits, keys, ranks = [], pattern_keys(checkpoint), Patterns(adapter.config.get("rank_pattern"))
    for name, pair in loras.items():
        (rank, columns), (rows, _) = adapter.tensors[pair["A"]].shape, adapter.tensors[pair["B"]].shape
        module = modules.get(short(name))
        shape = stored.get(f"{short(name)}.weight") if not model else None
        if model and (stack := expert_parameter(adapter, name, model)):
            experts, *sides = stack[1].shape
            shape, rank = tuple(sides), rank // experts
        elif hasattr(module, "weight") and module is not None:
            transposed = "embedding" in pair["A"].rpartition(".")[2] or type(module).__name__ == "Conv1D"
            shape = tuple(module.weight.shape)[:: -1 if transposed else 1]
        elif model and "auto_map" not in checkpoint.config and not re.search(r"experts\.\d|block_sparse_moe", name):
            misfits.append(f"{pair['A']} adapts a module that the base doesn't have")
        if shape and shape != (rows, columns):
            misfits.append(f"{pair['A']} and its B make a {[rows, columns]} matrix, and the base has {list(shape)}")
        elif rank != (stated := ranks.get(keys[name], adapter.config["r"])):
            misfits.append(f"{pair['A']} has rank {rank}, and adapter_config.json says {stated}")
        if module is not None and module in input_and_head and input_and_head[1] is not None and _tied(model):
            findings.refuse(
                f"A GGUF adapter can't adapt {short(name)} when the head is tied to the embeddings. {MERGE}"
            )
    if misfits:
        more = f" ({len(misfits) - 1} more don't fit)" if len(misfits) > 1 else ""
        findings.refuse(f"{misfits[0]}{more}. Give --base the model that the adapter was trained on.", "shapes")


def _tied(model: Any) -> bool:
    return bool(getattr(model.config, "tie_word_embeddings", False))


def _check_saved_layers(checkpoint: Checkpoint, adapter: Adapter, findings: Findings) -> None:
    """Check that the base layers that peft saved still equal the base's, since upstream drops them."""
    stored = {short(name): info for name, info in checkpoint.tensors.items()}
    for name, info in adapter.tensors.items():
        if not name.endswith(".base_layer.weight"):
            continue
        if not stored:
            findings.refuse(
                f"The adapter saved {name}, and a GGUF adapter can't express it if it differs from the base's. To "
                "have that checked, give --base a hub id or a folder with weights.",
                "adapter",
            )
        elif short(name) in stored and not tensors.equal(info, stored[short(name)]):
            findings.refuse(f"A GGUF adapter can't express {name}, which differs from the base's. {MERGE}")
