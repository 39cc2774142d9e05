"""Lists the values to try for each config setting, from the config's fields and model code. For workers only."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from portkit.atlas.survey import Variation
from portkit.atlas.tiny_configs import model_class, settings
from portkit.checkpoint import Checkpoint
from portkit.checkpoint.model import text_level
from portkit.checkpoint.shrink import WINDOWS
from portkit.reference.effective_config import BOOKKEEPING
from portkit.upstream.atlas import BOUNDARY, DEPTH, HEAD_SIZE, ORDER, Flat, is_per_layer

ACTIVATIONS = ("silu", "gelu_pytorch_tanh", "relu")
NEVER_ZERO = re.compile(r"per_tok|top_?k|heads?$|group|hidden_layers|n_layers?$|expand")
ORIGINAL = {"original_max_position_embeddings": 256}
SCALINGS: dict[str, Flat] = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 16.0, **ORIGINAL},
    "llama3": {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "longrope": {"factor": 16.0, **ORIGINAL},
}
OF_SCALING = {"rope_type", "short_factor", "long_factor", "beta_fast", "beta_slow", "truncate", "attention_factor"}
OF_SCALING |= {"mscale", "mscale_all_dim", *(key for keys in SCALINGS.values() for key in keys)}


def variations(checkpoint: Checkpoint) -> tuple[list[Variation], Flat]:
    """Return the variations to try, and transformers' default settings, which are usually a published model's."""
    cls, current = model_class(checkpoint.architecture), settings(checkpoint)
    text = type(cls.config_class().get_text_config())
    types = {field.name: str(field.type) for field in dataclasses.fields(text)}
    code = inspect.getsource(inspect.getmodule(cls) or cls) + inspect.getsource(text)
    unlisted = dict.fromkeys(re.findall(r"getattr\((?:self\.)?config, \"(\w+)\"", code))
    given, listed, lists = text_level(checkpoint.config), list[Variation](), list[str]()
    for key, value in ({"head_dim": None} | unlisted | current).items():
        level, _, last = key.rpartition(".")
        if last == "rope_type":
            listed += _rope_variations(level, current)
        elif is_per_layer(value, current[DEPTH]):
            lists.append(key)
        elif key != HEAD_SIZE and not BOOKKEEPING.search(key) and not (level and last in OF_SCALING):
            listed += [Variation(key, [{key: one} for one in values]) for values in _values(key, value, types, code)]
            listed += [Variation(key, [{key: ...}])] if key in given and key not in types else []
    switches = [each for each in listed if not each.when and type(each.changes[0].get(each.setting)) in (bool, str)]
    switches = [Variation(key, [{key: None}]) for key in WINDOWS] + [e for e in switches if "." not in e.setting]
    listed += [each for key in lists for each in _layer_variations(key, current[key], switches)]
    return listed, settings(Checkpoint(checkpoint.source, {"architectures": [checkpoint.architecture]}))


def _values(key: str, value: Any, types: dict[str, str], code: str) -> Iterator[list[Any]]:
    """Yield a list for each value to try: the value, then fallbacks in case transformers rejects or ignores it."""
    allowed = types.get(key, "")
    if isinstance(value, bool):
        yield [not value]
    elif isinstance(value, str) or (value is None and "str" in allowed and "dict" not in allowed.lower()):
        compared = re.findall(rf"{re.escape(key)}\"?(?:, [^)]*\))? (?:[=!]=|(?:not )?in) (.*)", code)
        words = re.findall(r"[\"'](\w+)[\"']", " ".join(line.partition(" and ")[0] for line in [allowed, *compared]))
        words += ACTIVATIONS if re.search(r"_act$|activation", key) else []
        yield from ([word] for word in sorted(set(words) - {value, "str"}))
    elif isinstance(value, list):
        if not value or all(type(item) is float for item in value):
            yield [[_other_float(item) if item else item for item in value] or [0]]
    elif value is None:
        yield from [[True], [False]] if "bool" in allowed else [[[0]]] if "list" in allowed else []
        yield from [[0.5]] if "float" in allowed else [[16]] if re.search(r"\bint\b(?!\])", allowed) else []
    elif type(value) is float or "float" in allowed or key.endswith("theta"):
        yield [_other_float(value), value * 4.0, value / 4]
    elif type(value) is int:
        yield [16, 2, 2 * value] if value > 256 and "vocab" not in key else [2 * value or 1, value + 1, value // 2]
        yield from [[1]] if re.search(r"(key_value|kv)(_n)?_heads|_groups?$", key) and value > 1 else []
        yield from [[0]] if 0 < value <= 2 and not NEVER_ZERO.search(key) else []
    if value not in (None, [], True, False) and "None" in allowed:
        yield [None]


def _other_float(value: float) -> float:
    """Return a different value, chosen so that changing an epsilon, base, limit or scale has a visible effect."""
    if value >= 1000:
        return 0.05 if value > 1e30 else 500.0
    return 1.5 if value > 2 else 1.0 if value == 0.5 else value / 2 if value >= 0.01 else 0.25


def _layer_variations(key: str, value: list[Any], switches: list[Variation]) -> Iterator[Variation]:
    """Yield variations of a per-layer list. A model with one kind of layer may need one of `switches` set too."""
    runs = [item for item, _ in groupby(value)]
    if len(runs) > 1:
        for item in dict.fromkeys(runs):
            remedies = [dataclasses.replace(each, when={key: [item]}) for each in switches]
            yield Variation(key, [{key: [item] * len(value)}], remedies=remedies)
        longer = {key: value[-1:] + value, DEPTH: len(value) + 1}  # some models force their last layer's kind
        yield Variation(key, [{key: value[-1:] + value[:-1]}, longer], kind=ORDER)
    if len(runs) == 2:
        edge, depth = 1 if value[1] == runs[0] else 2, max(len(value), 3)
        yield Variation(key, [{key: runs[:1] * edge + runs[1:] * (depth - edge), DEPTH: depth}], kind=BOUNDARY)


def _rope_variations(level: str, current: Flat) -> Iterator[Variation]:
    def at(changes: Flat) -> Flat:
        return {f"{level}.{key}": value for key, value in changes.items()}

    def one(key: str, value: Any, when: str) -> Variation:
        return Variation(f"{level}.{key}", [at({key: value})], at({"rope_type": when}))

    uneven = Variation(f"{level}.mscale", [at({"mscale": 4.0})], at({"rope_type": "yarn"}))
    published, other = (
        Variation(f"{level}.mscale_all_dim", [at(dict(mscale=each, mscale_all_dim=each))], uneven.when, [uneven])
        for each in (1.0, 0.7)
    )
    deeper = {
        "yarn": [
            *(one(*each, "yarn") for each in dict(attention_factor=0.8, beta_fast=4.0, beta_slow=4.0).items()),
            *(one("truncate", each, "yarn") for each in (True, False)),
            other,
        ],
        "longrope": [one("attention_factor", 0.8, "longrope")],
    }
    size = current.get("qk_rope_head_dim") or current.get("head_dim") or 0
    count, usual = int(size * current[f"{level}.partial_rotary_factor"]) // 2, current[f"{level}.rope_type"]
    factors = {"short_factor": [1 + i / 8 for i in range(count)], "long_factor": [1.0 + i for i in range(count)]}
    yield from deeper.get(usual, [])
    for name, keys in SCALINGS.items():
        changes = dict.fromkeys(sorted(OF_SCALING), ...) | keys | (factors if name == "longrope" else {})
        if name != usual:
            beside = ORIGINAL if keys.keys() & current.keys() else {}  # Phi-3 keeps this key at the top level
            scaled, remedies = [at(changes | {"rope_type": name}) | beside], [published] * (name == "yarn")
            yield Variation(f"{level}.rope_type", scaled, {}, deeper.get(name, []), remedies)
