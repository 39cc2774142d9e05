"""Coerces values in JSON configs to the types that their keys imply, such as "2" to 2 for a layer count."""

import math
import re
from typing import Any

from portkit.errors import InputError

COUNTS = re.compile(
    r"(^|_)(size|dim|dims|layers?|heads?|experts|embeddings|positions|window|kernel|length|groups?|interval|rank"
    r"|indices|section|bits|top_k|tok|token_ids?)$|^(num|n|d)_|^(r|id|ids|type_id)$"
)
REALS = re.compile(r"(^|_)(eps|epsilon|theta|factor|temperature|top_p|min_p|penalty|alpha|pct)$|^rotary_emb_base$")
SWITCHES = re.compile(r"^(use|tie|add|is|do|norm|scale)_|_bias$")
ADAPTER_NAMES = re.compile(
    r"_(modules|parameters|string|path|version|core|mapping)$|^(revision|layers_pattern|modules_to_save)$"
)
NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)
OBJECTS = ("rope_parameters", "rope_scaling", "quantization_config", "added_tokens_decoder")


def retyped(value: Any, file: str, key: str = "") -> Any:
    """Return `value` with `2.0` and `"2"` turned into 2 under keys that hold counts, and other such types fixed."""
    if isinstance(value, dict):
        if set(value) == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
            return retyped(float(value["__float__"]), file, key)
        if key == "vocab":  # its keys are tokens, not setting names
            return {name: _int_if_whole(item) for name, item in value.items()}
        return {name: retyped(item, file, name) for name, item in value.items()}
    if key in OBJECTS and value:
        raise InputError(f"{file}: {key} must be an object, in braces, but is {value!r}. Fix it.")
    if isinstance(value, list):
        if key in ("merges", "vocab"):
            return value
        items = [retyped(item, file, key) for item in value]
        return value if len({type(item) for item in items}) > len({type(item) for item in value}) else items
    if isinstance(value, str) and SWITCHES.search(key) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"  # as a string, "false" would count as true
    real, count = REALS.search(key), COUNTS.search(key)
    if isinstance(value, str) and key not in ("id", "ids") and (real or count):
        if NUMBER.fullmatch(value):
            value = float(value)
        elif (real or key.endswith(("_size", "_embeddings"))) and re.fullmatch(r"\s*\d[\d\s.,eE+-]*", value):
            raise InputError(f"{file}: {key} is {value!r}, which is not a number. Write it like 1000 or 0.5.")
    if real and isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{file}: {key} is {value}. Give it a finite value.")
    return _int_if_whole(value) if count and not real else value


def retyped_adapter(value: Any, key: str = "") -> Any:
    """Coerce the values of adapter_config.json. All but names are numbers, booleans or peft's keywords."""
    if isinstance(value, dict):
        return {
            name: item if not key and ADAPTER_NAMES.search(name) else retyped_adapter(item, key or name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [retyped_adapter(item, key) for item in value]
    if not isinstance(value, str):
        return _int_if_whole(value)
    if NUMBER.fullmatch(value):
        return _int_if_whole(float(value))
    word = value.strip().lower()
    if key in ("peft_type", "task_type"):
        return word.upper()
    return {"true": True, "false": False}.get(word, word if key in ("bias", "init_lora_weights") else value)


def _int_if_whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
