"""Finds the converter's classes that could convert a checkpoint whose own class it lacks. For workers only."""

import difflib
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import transformers

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.model import OTHER_TOWERS, StandIn, text_level
from portkit.checkpoint.quantization import decoded_shapes
from portkit.errors import InputError, list_some
from portkit.reference import modeling
from portkit.reference.effective_config import BESIDE_ROPE, BOOKKEEPING
from portkit.upstream.atlas import DEPTH, is_per_layer
from portkit.wrappers import vendor

LAYER = re.compile(r"\.(\d+)\.")
LAYERS_COMPARED = 4
MOST_BUILT, MOST_SHOWN = 40, 3
GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
PRETRAINERS = ("ForMaskedLM", "ForPreTraining")  # encoders with a head that only pretraining uses
ALWAYS_FOLLOWED = ("head_dim", "tie_word_embeddings", "quantization_config")


@dataclass(frozen=True)
class Fit:
    """How well one of the converter's classes suits a checkpoint."""

    architecture: str
    misfits: tuple[str, ...]  # the kinds of tensor that it lacks, needs or shapes differently
    ignored: tuple[str, ...]  # the config's keys that it doesn't read
    assumed: int  # the number of its settings that the config doesn't state

    def __str__(self) -> str:
        notes = [f"differs in {list_some(self.misfits)}"] * bool(self.misfits)
        notes += [f"would ignore {', '.join(self.ignored)}" if self.ignored else "would ignore no setting"]
        return f"{self.architecture} ({'; '.join(notes)})"


def _registry() -> dict[str, Any]:
    return next(
        dict(names) for kind, names in vendor.loaded[0]["ModelBase"]._model_classes.items() if kind.name == "TEXT"
    )


def _as_class(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """Return the checkpoint with a config that names this class, and its model_type if transformers has it."""
    named = replace(checkpoint, config=checkpoint.config | {"architectures": [name]})
    model_type = cls.config_class.model_type if (cls := modeling.model_class(named)) else named.config.get("model_type")
    return replace(named, config=named.config | {"model_type": model_type})


def is_supported(checkpoint: Checkpoint) -> bool:
    """Return whether the converter finds a class for the config."""
    base = sys.modules[vendor.loaded[0]["ModelBase"].__module__]
    config = checkpoint.config | {"text_config": text_level(checkpoint.config)}
    return base.get_model_architecture(config, base.ModelType.TEXT).lower() in map(str.lower, _registry())


def sibling(checkpoint: Checkpoint) -> StandIn | None:
    """Return a class of the converter's that holds the same layers in transformers, with or without a head."""
    name, cls = checkpoint.architecture, modeling.model_class(checkpoint)
    is_backbone = name.endswith("Model") and not name.endswith(GENERATORS)
    if not cls or checkpoint.settings.get("is_encoder_decoder") or not (is_backbone or name.endswith(PRETRAINERS)):
        return None
    for other in sorted(_registry(), key=len):
        twin = vars(sys.modules[cls.__module__]).get(other)
        if not twin or twin.config_class is not cls.config_class:
            continue
        prefix, model_type = f"{twin.base_model_prefix}.", cls.config_class.model_type
        if is_backbone and other.endswith(GENERATORS):
            return StandIn(other, model_type, new_prefix=prefix)
        if not is_backbone and other.endswith("Model"):
            return StandIn(other, model_type, old_prefix=prefix)
    return None


def chosen(checkpoint: Checkpoint, name: str) -> tuple[StandIn, tuple[str, ...]]:
    """Return the stand-in for --architecture, and the config's keys that it would ignore."""
    spelled = {each.lower(): each for each in _registry()}
    if name.lower() not in spelled:
        near = difflib.get_close_matches(name, _registry(), 1, 0.6)
        hint = f"Did you mean {near[0]}?" if near else "`portkit architectures` lists them."
        raise InputError(f"llama.cpp's converter has no class {name}. {hint}")
    name = name if name in _registry() else spelled[name.lower()]
    renamed = _as_class(checkpoint, name)
    cls = modeling.model_class(renamed)
    return StandIn(name, str(renamed.config["model_type"])), _compare_keys(checkpoint, cls)[0] if cls else ()


def _compare_keys(checkpoint: Checkpoint, cls: Any) -> tuple[tuple[str, ...], int]:
    """Return the config's keys that the class doesn't read, and the number of its own that the config lacks."""
    config = cls.config_class.sub_configs.get("text_config", cls.config_class)
    defaults = config().to_dict() if hasattr(config, "to_dict") else {}
    known = {*defaults, *getattr(config, "attribute_map", ()), *ALWAYS_FOLLOWED}
    known |= (
        {"rope_parameters", "rope_scaling", *BESIDE_ROPE[:1]} if {"rope_parameters", "rope_theta"} & known else set()
    )
    stated = text_level(checkpoint.config)
    ignored = (key for key in stated.keys() - known if stated[key] is not None and not BOOKKEEPING.search(key))
    generic = transformers.PretrainedConfig().to_dict()
    return (
        tuple(sorted(key for key in ignored if key not in generic)),
        sum(key not in stated and key not in generic and not BOOKKEEPING.search(key) for key in defaults),
    )


def _first_layers(checkpoint: Checkpoint) -> tuple[Checkpoint, dict[str, Any]]:
    """Return the language model cut to a few layers, which are quick to build, and its tensors' shapes."""
    config, depth = dict(text_level(checkpoint.config)), checkpoint.settings.get(DEPTH)
    if is_cut := type(depth) is int and depth > LAYERS_COMPARED:
        config = {
            key: value[:LAYERS_COMPARED] if is_per_layer(value, depth) else value for key, value in config.items()
        }
        config[DEPTH] = LAYERS_COMPARED
    shapes = {
        name: shape
        for name, shape in decoded_shapes(checkpoint).items()
        if not OTHER_TOWERS.search(name) and not name.endswith("inv_freq")
        if not (is_cut and (layer := LAYER.search(name)) and int(layer[1]) >= LAYERS_COMPARED)
    }
    return replace(checkpoint, config=config), shapes


def _unmapped(converter: Any, names: set[str]) -> tuple[int, int]:
    """Return how many of the names the class's graph has no tensor for, and how many of its tensors stay unused."""
    gguf = vendor.loaded[0]["gguf"]
    table = gguf.get_tensor_name_map(converter.model_arch, 1)
    kinds = [table.get_type(name, (".weight", ".bias")) for name in names]
    return kinds.count(None), len(set(gguf.MODEL_TENSORS[converter.model_arch]) - set(kinds))


def fitting_classes(checkpoint: Checkpoint) -> list[Fit]:
    """Return the classes that fit best, by loading the tensors' shapes into transformers' model of each."""
    small, shapes = _first_layers(checkpoint)
    # The converter stacks a layer's experts before it names them.
    names = {re.sub(r"experts\.\d+\.", "experts.", LAYER.sub(".0.", name, 1)) for name in shapes}
    endings = GENERATORS if kind.kind_of(checkpoint) == kind.GENERATION else ("",)
    converters = {name: cls for name, cls in _registry().items() if name in transformers.__all__}
    scores = {name: _unmapped(cls, names) for name, cls in converters.items() if name.endswith(endings)}
    # Llama's graph has tensors for many variants, so the count of unused ones would put it last.
    order = sorted(
        scores, key=lambda name: (scores[name][0], scores[name][1] * (converters[name].__name__ != "LlamaModel"))
    )
    fits = []
    for name in (name for name in order[:MOST_BUILT] if 2 * scores[name][0] < len(names)):
        with suppress(Exception):  # the class rejects this config
            cls = modeling.model_class(renamed := _as_class(small, name))
            if cls.config_class.sub_configs.get("text_config"):
                continue
            report = modeling.load_weightless(cls, modeling.load_config(renamed.config), shapes)[1]
            wrong = (each for fault in ("missing", "unexpected", "mismatched") for each in report[f"{fault}_keys"])
            misfits = {LAYER.split(each if isinstance(each, str) else each[0], 1)[-1] for each in wrong}
            fits.append(Fit(name, tuple(sorted(misfits)), *_compare_keys(checkpoint, cls)))
    fits.sort(key=lambda fit: (len(fit.misfits), len(fit.ignored), fit.assumed, fit.architecture))
    return [fit for fit in fits if not fit.misfits or fits[0].misfits][:MOST_SHOWN]


def refusal(checkpoint: Checkpoint) -> str:
    """Return the error for an architecture that the converter lacks, with the classes to try in its place."""
    message = f"llama.cpp doesn't support the architecture {checkpoint.architecture}."
    if kind.has_task_head(checkpoint):
        return f"{message} {kind.LOST_HEAD.format('It')}"
    if not (fits := fitting_classes(checkpoint) if checkpoint.tensors else []):
        return (
            f"{message} No class of the converter's is known to have its tensors. Check architectures in config.json, "
            "try a newer commit with --upstream, or rename the tensors in a patch, as RECIPE.md shows."
        )
    listed, flags = ", ".join(map(str, fits)), f"--architecture {fits[0].architecture}"
    if fits[0].misfits:
        return (
            f"{message} No class fits its tensors exactly. The nearest: {listed}. If only names or a layout differ, "
            f"give {flags} and write a patch, as RECIPE.md shows."
        )
    return f"{message} These classes fit its tensors and shapes, best first: {listed}. To try the first, give {flags}."
