"""With `save_original_format=False`, Nemotron-H has names and stacked experts that upstream can't read."""

import re
from functools import partial
from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples

STACKED = re.compile(r"(.*\.mixer\.experts)\.(up_proj|down_proj)")


def has_native_names(checkpoint: Checkpoint) -> bool:
    native = any(name.startswith("model.") or STACKED.fullmatch(name) for name in checkpoint.tensors)
    return checkpoint.config.get("model_type") == "nemotron_h" and native and not checkpoint.adapter


def one_expert(load: Any, expert: int) -> Any:
    return load()[expert]


def restore_layout(original: Original, model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, load in original(*args, **kwargs).items():
        name = re.sub(r"^model\.", "backbone.", name)
        if match := STACKED.fullmatch(name):
            for expert in range(load().shape[0]):
                tensors[f"{match[1]}.{expert}.{match[2]}.weight"] = partial(one_expert, load, expert)
        else:
            tensors[name] = load
    return tensors


def fixed(upstream: Upstream) -> bool:
    import torch

    usual = samples.nemotron_h()
    stacks: dict[str, Any] = {}
    for name in ("up_proj", "down_proj"):
        experts = [f"backbone.layers.1.mixer.experts.{expert}.{name}.weight" for expert in range(samples.EXPERTS)]
        stacks |= dict.fromkeys(experts)
        stacks[f"backbone.layers.1.mixer.experts.{name}"] = torch.stack([usual.tensors[each] for each in experts])
    native = usual.with_tensors(stacks).renamed(lambda name: name.replace("backbone.", "model."))
    return native.convert(upstream).has_tensors_of(usual.convert(upstream))


PATCH = Patch(
    status=Pending(), applies=has_native_names, hooks={"NemotronHModel.index_tensors": restore_layout}, fixed=fixed
)
