"""Defines the atlas: which architectures and settings the pinned llama.cpp runs correctly. `make atlas` measures it."""

import json
import re
from collections.abc import Callable
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from portkit.stored import Record, Stored

ATLAS_FILE = Path(__file__).with_name("atlas.json")
# Kinds of value. The last two are for a list that names each layer's kind.
NUMBER, ORDER, BOUNDARY = "a number", "another order", "more than one boundary"
HEAD_SIZE = "hidden_size / num_attention_heads"
CLAMP = re.compile(r"clip|clamp|limit")  # in the name of a setting that bounds activations
DEPTH, TIED = "num_hidden_layers", "tie_word_embeddings"
Flat = dict[str, Any]  # a language model's effective settings, with dots in the names of nested ones


def is_per_layer(value: Any, depth: int) -> bool:
    """Return whether a value is a list that gives each layer's kind, such as `layer_types`."""
    return isinstance(value, list) and len(value) == depth > 1 and all(map(_names_a_kind, value))


def _names_a_kind(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, int) and item in (0, 1))


def kind(settings: Flat, key: str) -> Any:
    """Return the kind of a setting's value. Values of the same kind take the same code path."""
    value: Any = settings.get(key)
    if is_per_layer(value, settings[DEPTH]):
        return sorted(set(value))
    if isinstance(value, list):
        return NUMBER if value else None
    return NUMBER if type(value) in (int, float) and value else value


def _comparable_value(settings: Flat, key: str) -> Any:
    """Return a setting's value. A per-layer list of one repeated item is cut to that item, so depth doesn't matter."""
    value: Any = settings.get(key)
    return value[:1] if is_per_layer(value, settings[DEPTH]) and len(set(value)) == 1 else value


class Rule(Record):
    """A setting that gives a wrong file, or one that doesn't load, and that no other check refuses."""

    setting: str
    wrong: list[Any]  # kinds of value
    right: Any = None  # a value that works
    same_as: str | None = None  # or another setting whose value works for this one
    when: Flat = {}
    loads: bool = True
    misread: bool = False  # it was wrong although transformers ignored it

    def is_broken(self, settings: Flat, derived: Flat) -> bool:
        """Return whether these settings violate the rule.

        `derived` has the per-layer lists that transformers generates when the config gives none.
        """
        value: Any = settings.get(self.setting)
        if value == self.wanted(settings, derived) or any(
            _comparable_value(settings, key) != self.when[key] for key in self.when
        ):
            return False
        if is_per_layer(value, settings[DEPTH]) and len(runs := [item for item, _ in groupby(value)]) > 1:
            uneven = BOUNDARY in self.wrong and runs != [self.right[0], self.right[-1]]
            return value != derived.get(self.setting) and (ORDER in self.wrong or uneven)
        return kind(settings, self.setting) in self.wrong

    def wanted(self, settings: Flat, derived: Flat) -> Any:
        if ORDER in self.wrong:
            return derived.get(self.setting)
        return settings.get(self.same_as) if self.same_as else self.right


class AtlasEntry(Record):
    """The results for one model_type, at its usual sizes or at those by which llama.cpp detects a specific model."""

    architecture: str  # the class that was tried
    sizes: dict[str, list[int]] = {}  # each setting's minimum and maximum
    untried: str = ""  # why transformers gave no reference
    fault: str = ""  # why no config of it gave correct results
    silent: bool = False  # whether that fault shows only when the file is run
    settings: Flat = {}  # a config that gives correct results
    needs: Flat = {}  # where that differs from transformers' default config, which gave wrong results
    followed: dict[str, list[Any]] = {}  # for each setting, the other kinds of value that do too
    idle: list[str] = []  # the followed settings that had no effect, but may have one if another changes kind
    rules: list[Rule] = []
    refused: list[str] = []  # settings on which the converter or another check stops
    unexplained: list[str] = []  # sizes that failed, and for which no rule was found

    @property
    def exceptions(self) -> set[str]:
        return {rule.setting for rule in self.rules} | {*self.refused, *self.unexplained}

    def covers(self, settings: Flat, derived: Flat, is_read: Callable[[str], bool]) -> bool:
        """Return whether the atlas tested every way in which these settings differ from the entry's config.

        At most one setting may change its kind of value, since two could interact in a way that wasn't tested.
        """
        if not self.followed or any(rule.is_broken(settings, derived) for rule in self.rules):
            return False
        known = self.settings.keys() | self.followed.keys() | self.exceptions
        keys = (known | set(filter(is_read, settings.keys() - known))) - {HEAD_SIZE}
        differing = {key for key in keys if _comparable_value(settings, key) != _comparable_value(self.settings, key)}
        switches = {key for key in differing if kind(settings, key) != kind(self.settings, key)}
        return (
            all(kind(settings, key) in self.followed.get(key, ()) for key in differing)
            and not differing.intersection(self.unexplained)
            and len(switches) <= 1
            and (switches <= {TIED} or not (differing - switches).intersection(self.idle))
        )


class Atlas(Stored):
    commit: str
    transformers: str
    architectures: dict[str, str]  # for each class that the pin converts: its model_type, or why it has none
    families: dict[str, list[AtlasEntry]]  # by model_type; the first is for the usual sizes

    def entry(self, family: str, settings: Flat) -> AtlasEntry | None:
        def fits(entry: AtlasEntry) -> bool:
            return all(least <= (settings.get(key) or 0) <= most for key, (least, most) in entry.sizes.items())

        return next(filter(fits, reversed(self.families.get(family, []))), None)

    def text(self) -> str:
        """Return the atlas as JSON, with a line for each family and architecture so that a diff shows what changed."""

        def lines(value: Any) -> str:
            if not isinstance(value, dict):
                return json.dumps(value)
            return "{\n" + ",\n".join(f"{json.dumps(key)}: {lines(value[key])}" for key in value) + "\n}"

        return lines({"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)) + "\n"


@cache
def shipped_atlas() -> Atlas:
    return Atlas.read(ATLAS_FILE)
