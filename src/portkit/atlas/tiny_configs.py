"""Builds a tiny config of each architecture from transformers' defaults. For workers only.

A config is kept as its class's arguments, so that derived settings are recomputed when another setting changes.
"""

import copy
import dataclasses
import json
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from portkit.atlas import lookup
from portkit.atlas.agreement import Agreement
from portkit.atlas.miniature_run import compare_engines
from portkit.atlas.workbench import NoVerdict, Workbench
from portkit.checkpoint import Checkpoint, shrink
from portkit.errors import first_line
from portkit.reference import effective_config
from portkit.upstream.atlas import DEPTH, Flat, is_per_layer
from portkit.wrappers import vendor

SIZES = tomllib.loads(Path(__file__).with_name("tiny.toml").read_text())
DEPTHS = (2, 3, 4, 6, 8)
UNKNOWN = "transformers doesn't have it."
NOT_CAUSAL = "The survey tries only causal language models. With the runtime, converting tries a miniature of it."
PROJECTOR = "This name is a projector's. Its language model has the verdict of its own architecture."


def architectures(_: Checkpoint) -> tuple[str, dict[str, str], dict[str, str]]:
    """Return transformers' version, each architecture's model_type (or why it has none), and each type's class."""
    model_types, candidates = {}, dict[str, list[tuple[bool, bool, bool, int, str]]]()
    for name in sorted(line.split()[1] for line in vendor.supported_models() if line.startswith("TEXT")):
        try:
            config = (cls := model_class(name)).config_class()
        except StopIteration:
            model_types[name] = UNKNOWN
        except Exception as error:
            model_types[name] = f"transformers can't build it: {first_line(error)}"
        else:
            model_types[name] = family = config.get_text_config().model_type
            if not cls.can_generate() or config.is_encoder_decoder:
                model_types[name] = NOT_CAUSAL
                continue
            rank = ("Assistant" in name, config.model_type != family, name != cls.__name__, len(name), name)
            candidates.setdefault(family, []).append(rank)
    projectors = {line.split()[1]: PROJECTOR for line in vendor.supported_models()}
    model_types = dict(sorted((projectors | model_types).items()))
    classes = {family: min(ranks)[-1] for family, ranks in sorted(candidates.items())}
    return transformers.__version__, model_types, classes


def model_class(architecture: str) -> Any:
    return getattr(transformers, next(name for name in transformers.__all__ if name.lower() == architecture.lower()))


def _with_nulls(value: Any) -> Any:
    return json.loads(json.dumps(value).replace('"null"', "null"))


def _size_arguments(cls: Any, sizes: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    keys = {field.name for field in dataclasses.fields(cls)}
    named = {key if key in keys else cls.attribute_map.get(key): value for key, value in sizes.items()}
    wanted = {key: named[key] for key in sorted(keys & named.keys())} | more
    return {key: _with_nulls(value) for key, value in wanted.items() if value != "absent"}


def _arguments(config: Any, text: Any, depth: int) -> dict[str, Any]:
    hints = SIZES["families"].get(config.model_type, {})
    if config is text:
        latent = SIZES["latent"] if config.to_dict().get("kv_lora_rank") else {}
        return _size_arguments(type(config), SIZES["text"] | latent | {DEPTH: depth}, hints)
    parts = {name: part for name in config.sub_configs if (part := getattr(config, name, None))}
    nested = {name: _arguments(part, text, depth) | {"model_type": part.model_type} for name, part in parts.items()}
    return _size_arguments(type(config), SIZES["towers"], nested | hints)


def tiny_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the arguments of a tiny config, with the fewest layers that still include every kind of layer."""
    cls = model_class(checkpoint.architecture).config_class
    default = cls()

    def kinds(config: Any) -> set[str]:
        settings, depth = config.get_text_config().to_dict(), getattr(config.get_text_config(), DEPTH, 0)
        return {f"{key} {item}" for key, value in settings.items() if is_per_layer(value, depth) for item in value}

    tried: list[tuple[Any, dict[str, Any]]] = []
    for depth in DEPTHS:
        with suppress(*[Exception] * (depth != DEPTHS[-1] or bool(tried))):
            arguments = _arguments(default, default.get_text_config(), depth)
            tried.append((cls(**copy.deepcopy(arguments)), arguments))
    config, arguments = min(tried, key=lambda each: len(kinds(default) - kinds(each[0])))
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    ropes = {"rope_parameters": rope | SIZES["ropes"].get(config.get_text_config().model_type, {})} if rope else {}
    return shrink.with_settings(arguments, ropes) | checkpoint.config


def saved(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its config as transformers would save it."""
    try:
        config = model_class(checkpoint.architecture).config_class(**copy.deepcopy(checkpoint.config))
        return Checkpoint(checkpoint.source, json.loads(config.to_json_string()))
    except Exception as error:
        raise NoVerdict(f"transformers rejects a tiny config of it: {first_line(error)}") from error


def settings(checkpoint: Checkpoint) -> Flat:
    return effective_config.flat(saved(checkpoint))[1]


def trial(checkpoint: Checkpoint, bench: Workbench, scratch: Path, seed: int) -> tuple[Flat, Agreement | NoVerdict]:
    flat_settings: Flat = {}
    try:
        flat_settings = effective_config.flat(checkpoint := saved(checkpoint))[1]
        return flat_settings, compare_engines(checkpoint, bench, scratch, seed)
    except NoVerdict as error:
        return flat_settings, error


def are_alike(checkpoint: Checkpoint, arguments: dict[str, Any]) -> bool:
    """Return whether transformers computes the same outputs from the checkpoint's config and from `arguments`."""
    with suppress(Exception):
        pair = (lookup.Config(saved(each)) for each in (checkpoint, Checkpoint(checkpoint.source, arguments)))
        return lookup.agreement(*pair).is_exact
    return False
