"""What the pin's runtime was measured to do with each architecture and setting. `make atlas` writes the file."""

import json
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
DEPTH, TIED = "num_hidden_layers", "tie_word_embeddings"
Flat = dict[str, Any]  # a language model's effective settings, with dots in the names of nested ones


def is_per_layer(value: Any, depth: int) -> bool:
    """Whether it names each layer's kind."""
    return isinstance(value, list) and len(value) == depth > 1 and all(map(_names_a_kind, value))


def _names_a_kind(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, int) and item in (0, 1))


def kind(settings: Flat, key: str) -> Any:
    """Values of one kind take the same path through the code."""
    value: Any = settings.get(key)
    if is_per_layer(value, settings[DEPTH]):
        return sorted(set(value))
    if isinstance(value, list):
        return NUMBER if value else None
    return NUMBER if type(value) in (int, float) and value else value


def _brief(settings: Flat, key: str) -> Any:
    """A list with one kind of layer is the same at any depth."""
    value: Any = settings.get(key)
    return value[:1] if is_per_layer(value, settings[DEPTH]) and len(set(value)) == 1 else value


class Rule(Record):
    """A setting that gives a wrong file, or one that doesn't load, and that no other check refuses."""

    setting: str
    wrong: list[Any]  # kinds of value
    right: Any = None  # a value that works
    same_as: str | None = None  # or the setting whose value does
    when: Flat = {}
    loads: bool = True
    misread: bool = False  # it was wrong although transformers ignored it

    def is_broken(self, settings: Flat, derived: Flat) -> bool:
        """`derived` has the lists that transformers makes for the layers where the config gives none."""
        value: Any = settings.get(self.setting)
        if value == self.wanted(settings, derived) or any(_brief(settings, key) != self.when[key] for key in self.when):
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
    """One model_type, at the usual sizes or at those by which the runtime recognises a certain model."""

    architecture: str  # the class that was tried
    sizes: dict[str, list[int]] = {}  # the least and the most
    untried: str = ""  # why transformers gave no reference
    fault: str = ""  # why no config of it was found to be right
    silent: bool = False  # and nothing but the runtime shows that
    settings: Flat = {}  # a config that is right
    followed: dict[str, list[Any]] = {}  # other kinds of value that are right
    idle: list[str] = []  # those among them that changed nothing, and may matter beside another switch
    rules: list[Rule] = []
    refused: list[str] = []  # settings on which the converter or another check stops
    unexplained: list[str] = []  # sizes that failed, and for which no rule was found

    @property
    def exceptions(self) -> set[str]:
        return {rule.setting for rule in self.rules} | {*self.refused, *self.unexplained}

    def covers(self, settings: Flat, derived: Flat, is_read: Callable[[str], bool]) -> bool:
        """Whether each difference was tried. Two switches may meet in a way that wasn't, so only one may differ."""
        if not self.followed or any(rule.is_broken(settings, derived) for rule in self.rules):
            return False
        known = self.settings.keys() | self.followed.keys() | self.exceptions
        keys = (known | set(filter(is_read, settings.keys() - known))) - {HEAD_SIZE}
        differing = {key for key in keys if _brief(settings, key) != _brief(self.settings, key)}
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
    architectures: dict[str, str]  # each that the pin converts: its model_type here, or else why it has none
    families: dict[str, list[AtlasEntry]]  # by model_type; the first is for the usual sizes

    def entry(self, family: str, settings: Flat) -> AtlasEntry | None:
        def fits(entry: AtlasEntry) -> bool:
            return all(least <= (settings.get(key) or 0) <= most for key, (least, most) in entry.sizes.items())

        return next(filter(fits, reversed(self.families.get(family, []))), None)

    def text(self) -> str:
        """A line for each family and architecture, so that a diff shows what changed."""

        def lines(value: Any) -> str:
            if not isinstance(value, dict):
                return json.dumps(value)
            return "{\n" + ",\n".join(f"{json.dumps(key)}: {lines(value[key])}" for key in value) + "\n}"

        return lines({"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)) + "\n"


@cache
def shipped_atlas() -> Atlas:
    return Atlas.read(ATLAS_FILE)
