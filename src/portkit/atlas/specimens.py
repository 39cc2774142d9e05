"""A tiny config of each architecture, from transformers' own defaults. For workers only."""

import dataclasses
import json
import tomllib
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import transformers

from portkit.checkpoint import Checkpoint, narrow
from portkit.checkpoint.model import text_level
from portkit.errors import first_line
from portkit.reference import effective
from portkit.upstream.atlas import ATLAS_FILE, DEPTH, is_per_layer
from portkit.wrappers import vendor

SIZES = tomllib.loads(ATLAS_FILE.with_name("tiny.toml").read_text())
DEPTHS = (2, 3, 4, 6, 8)
UNKNOWN = "transformers doesn't have it."
NOT_CAUSAL = "It is not a causal language model."


def architectures(blank: Checkpoint) -> tuple[str, dict[str, str], dict[str, str]]:
    """transformers' version; each architecture's model_type or why it has none; and the class to try for each type."""
    found, chosen = {}, dict[str, str]()
    known = {name.lower(): name for name in transformers.__all__}
    for name in sorted(line.split()[1] for line in vendor.supported_models() if line.startswith("TEXT")):
        try:
            cls = getattr(transformers, known[name.lower()])
            config = cls.config_class()
        except Exception as error:
            found[name] = UNKNOWN if name.lower() not in known else f"transformers can't build it: {first_line(error)}"
            continue
        if not cls.can_generate() or config.is_encoder_decoder:
            found[name] = NOT_CAUSAL
            continue
        found[name] = family = config.get_text_config().model_type
        if family not in chosen or (config.model_type == family and name == cls.__name__):
            chosen[family] = name
    return transformers.__version__, found, chosen


def _sized(cls: Any, sizes: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    keys = {field.name for field in dataclasses.fields(cls)}
    named = {key if key in keys else cls.attribute_map.get(key): value for key, value in sizes.items()}
    wanted = {key: named[key] for key in keys & named.keys()} | more
    return {key: None if value == "null" else value for key, value in json.loads(json.dumps(wanted)).items()}


def _arguments(config: Any, text: Any, depth: int) -> dict[str, Any]:
    if config is text:
        family = SIZES["families"].get(config.model_type, {})
        return _sized(type(config), SIZES["text"] | {DEPTH: depth}, family)
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    nested = {
        name: _arguments(part, text, depth) | {"model_type": part.model_type} for name, part in parts.items() if part
    }
    return _sized(type(config), SIZES["towers"], SIZES["families"].get(config.model_type, {}) | nested)


def specimen(checkpoint: Checkpoint) -> dict[str, Any]:
    """As transformers would save it, at the least depth that has every kind of layer."""
    cls = _class(checkpoint.architecture).config_class
    usual = cls()

    def kinds(config: Any) -> set[str]:
        settings, depth = config.get_text_config().to_dict(), getattr(config.get_text_config(), DEPTH, 0)
        return {f"{key} {item}" for key, value in settings.items() if is_per_layer(value, depth) for item in value}

    tried: list[Any] = []
    for depth in DEPTHS:
        with suppress(*[Exception] * (depth != DEPTHS[-1] or bool(tried))):
            tried.append(cls(**_arguments(usual, usual.get_text_config(), depth)))
    config = min(tried, key=lambda each: len(kinds(usual) - kinds(each)))
    return dict(json.loads(config.to_json_string()), architectures=[checkpoint.architecture])


def _class(architecture: str) -> Any:
    return getattr(transformers, next(name for name in transformers.__all__ if name.lower() == architecture.lower()))


def resized(checkpoint: Checkpoint, sizes: dict[str, int]) -> dict[str, Any]:
    """A list for each layer is repeated to the new depth."""
    text, depth = text_level(checkpoint.config), effective.setting(checkpoint, DEPTH)
    lists = {key: value for key, value in text.items() if is_per_layer(value, depth)}
    longer = {key: list(islice(cycle(value), sizes.get(DEPTH, depth))) for key, value in lists.items()}
    return narrow.with_settings(checkpoint.config, longer | sizes)
