"""Builds a miniature model with random weights, and lists config changes to try on it. For workers only."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import pairs
from portkit.checkpoint.model import text_level
from portkit.checkpoint.shrink import SMALL
from portkit.errors import first_line
from portkit.reference import modeling
from portkit.reference.loading import Unavailable
from portkit.system.machine import cores
from portkit.system.private_apis import model_from_config

MOST_PARAMETERS = 5 * 10**8
SPREAD = 1.2  # the target std of a matrix's outputs and of the logits: flat predictions would hide a fault
ROUTERS = 2
ADAPTER_SHARE = 0.3  # the size of a random adapter's change to a matrix, relative to the matrix
LORA_SETTINGS = (
    "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "fan_in_fan_out", "target_modules",
    "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
)  # fmt: skip
NUDGE, MOST_GAIN = 1e-4, 15  # relative noise added to the embeddings, and how much the logits may amplify it
RESCALING = re.compile(r"\.(q_norm|post_\w+norm)\.weight$")  # they undo any scaling of the matrices before them
BOOKKEEPING = {"architectures", "model_type", "transformers_version", "dtype", "torch_dtype", "use_cache", "auto_map"}


def build(checkpoint: Checkpoint, seed: int) -> Any:
    try:
        cls, config = modeling.model_class(checkpoint), modeling.load_config(modeling.raw_config(checkpoint))
        count = sum(each.numel() for each in modeling.weightless(cls, config).parameters())
        if count > MOST_PARAMETERS:
            raise ValueError(f"narrowed, it still has {count:,} parameters")
        torch.set_num_threads(1 if count <= SMALL else cores())
        torch.manual_seed(seed)
        with torch.no_grad():
            _randomise(model := model_from_config(cls, config, dtype=torch.float32, attn_implementation="eager").eval())
    except Exception as error:
        raise Unavailable(f"transformers can't build a miniature of it: {first_line(error)}") from error
    return model


def twin(model: Any, checkpoint: Checkpoint) -> Any:
    """Return a model with the same weights and `checkpoint`'s config."""
    config = modeling.load_config(modeling.raw_config(checkpoint))
    other = model_from_config(type(model), config, dtype=torch.float32, attn_implementation="eager").eval()
    other.load_state_dict(model.state_dict(), assign=True)
    return other


def save(model: Any, checkpoint: Checkpoint, folder: Path) -> None:
    """Save the model with `checkpoint`'s exact config, since transformers would write different keys."""
    model.generation_config = None
    model.can_generate = lambda: False  # or else its sampling settings would be validated and saved
    try:
        model.save_pretrained(folder)
        del model.can_generate
    except Exception as error:
        raise Unavailable(f"transformers can't save a miniature of it: {first_line(error)}") from error
    (folder / "config.json").write_text(json.dumps(checkpoint.config))


def with_adapter(model: Any, adapter: Adapter, folder: Path) -> Any:
    """Return the model with a random LoRA that has this adapter's config and targets, and save that in `folder`."""
    import peft

    modules = {modeling.short(name): name for name, _ in model.named_modules()}
    targets = [modules.get(modeling.short(name)) for name in pairs(adapter)]
    settings = {key: value for key, value in adapter.config.items() if key in LORA_SETTINGS}
    if all(targets) and not settings.get("target_parameters"):  # the config's patterns may use another version's names
        settings |= {
            "target_modules": targets,
            "exclude_modules": None,
            "layers_to_transform": None,
            "layers_pattern": None,
        }
    scale = ADAPTER_SHARE * SPREAD / model.get_input_embeddings().weight.shape[-1] ** 0.5
    try:
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings))
        for layer in (each for each in adapted.modules() if isinstance(each, peft.tuners.lora.LoraLayer)):
            spread = (scale / layer.scaling["default"] / layer.r["default"] ** 0.5) ** 0.5
            for name, tensor in layer.named_parameters():
                if name.startswith("lora_"):
                    tensor.data.normal_(0, spread)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    except Exception as error:
        raise Unavailable(f"peft can't put such an adapter on a miniature: {first_line(error)}") from error
    return adapted.eval()


def _randomise(model: Any) -> None:
    """Randomise the weights. Norms, biases and gates start as constants, which would hide a lost or swapped tensor."""
    scale = SPREAD / model.get_input_embeddings().weight.shape[-1] ** 0.5
    for tensor in {each.data_ptr(): each for each in model.state_dict().values() if each.is_floating_point()}.values():
        spread = float(tensor.flatten()[:4096].std()) if tensor.numel() > 1 else 0
        if tensor.ndim < 2 or not spread > 0:
            tensor += torch.randn_like(tensor) * (0.15 if tensor.ndim < 2 else scale)
        elif abs(float(tensor.flatten()[:4096].mean())) < spread:  # not a table of decay rates, or the like
            tensor *= scale / spread
    for module in model.modules():  # the small initial time steps would hide both the SSM state and time_step_limit
        if hasattr(module, "time_step_limit") and hasattr(module, "dt_bias"):
            module.dt_bias += 3
    # In a deep stack of routers, rounding alone changes the choice of experts. So only the first few count.
    stacks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for tensor in (tensor for stack in stacks[ROUTERS:] for tensor in stack.parameters()):
        tensor.zero_()
    for tensor in (tensor for stack in stacks[:ROUTERS] for tensor in stack.parameters() if stacks[ROUTERS:]):
        tensor *= 1.6  # to make up for the zeroed experts
    for _ in range(3):  # damp the layers, or they would amplify the two engines' rounding differences
        logits, nudged = _logits(model, 0), _logits(model, NUDGE)
        if (logits - nudged).norm() <= MOST_GAIN * NUDGE * logits.norm():
            break
        for name, tensor in model.named_parameters():
            if re.search(r"\.\d+\.", name):
                tensor *= 0.7 if tensor.ndim > 1 else 0.5 if RESCALING.search(name) else 1
    if (
        model.can_generate()
        and (head := model.get_output_embeddings()) is not None
        and 0 < (spread := float(logits.std())) < SPREAD / 2
    ):
        head.weight *= SPREAD / spread


def _logits(model: Any, nudge: float) -> Any:
    table = model.get_input_embeddings().weight
    with ExitStack() as stack:
        for module in (each for each in model.modules() if getattr(each, "weight", None) is table):
            if isinstance(module, torch.nn.Embedding):  # an encoder and its decoder each have one
                stack.enter_context(
                    module.register_forward_hook(lambda *call: call[-1] * (1 + nudge * torch.randn_like(call[-1])))
                )
        return modeling.outputs(model, input_ids=torch.arange(32)[None] + 4)


def alternatives(checkpoint: Checkpoint) -> list[tuple[str, dict[str, Any]]]:
    """Return a label and a config for each setting, with that setting reset or flipped. Likelier causes come first."""
    defaults, text = modeling.default_settings(checkpoint), text_level(checkpoint.config)

    def without(*path: str, **instead: Any) -> dict[str, Any]:
        level = text_level(config := copy.deepcopy(checkpoint.config))
        for key in path[:-1]:
            level = level[key]
        level.pop(path[-1], None)
        level.update(instead)
        return config

    def rope(level: dict[str, Any], *path: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for key, value in level.items():
            if isinstance(value, dict):
                yield from rope(value, *path, key)
            elif key not in ("rope_type", "type"):
                yield f"{'.'.join((*path, key))} = {shown(value)}", without(*path, key)

    nested = [key for key in ("rope_parameters", "rope_scaling") if isinstance(text.get(key), dict)]
    likely = [each for key in nested for each in rope(text[key], key)]
    switches, sizes = list[tuple[str, dict[str, Any]]](), list[tuple[str, dict[str, Any]]]()
    for key, value in (defaults | text).items():
        if (
            key not in defaults
            or key in BOOKKEEPING
            or key.endswith("_id")
            or key.startswith(("_", "output_", "return_", "init"))
        ):
            continue
        label = f"{key} = {shown(value)}"
        if isinstance(value, bool):
            switches.append((label, without(key, **{key: not value})))
        elif "window" in key and type(value) is int:
            likely[:0] = [(label, without(key, **{key: size})) for size in (2**20, None)]
        elif value != defaults[key]:
            (sizes if type(value) is int else likely).append((label, without(key)))
    derived = [key for key, value in text.items() if isinstance(value, list) and key in defaults.keys() - BOOKKEEPING]
    for label, config in [*likely, *switches, *sizes]:  # saved per-layer lists derive from these, so drop them too
        level = text_level(config := copy.deepcopy(config))
        if [level.pop(key) for key in derived if key in level] and re.search("window|interval|pattern|step", label):
            likely.append((label, config))
    switches.sort(key=lambda each: each[0].endswith(json.dumps(defaults[each[0].partition(" ")[0]])))
    return [each for each in (*likely, *switches, *sizes) if _is_small(replace(checkpoint, config=each[1]), checkpoint)]


def shown(value: Any) -> str:
    return text if len(text := json.dumps(value, default=str)) <= 60 else f"{text[:57]}..."


def _is_small(changed: Checkpoint, original: Checkpoint) -> bool:
    """Return whether the changed config is still small, since a default size is that of the full published model."""
    counts = [
        sum(p.numel() for p in m.parameters()) if (m := modeling.skeleton(each)) else 0 for each in (changed, original)
    ]
    return 0 < counts[0] <= 2 * counts[1]
