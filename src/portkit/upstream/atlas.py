"""What the pin's runtime was measured to do with each architecture and setting. `make atlas` writes the file."""

import json
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from portkit.stored import Record, Stored

ATLAS_FILE = Path(__file__).with_name("atlas.json")
PROVEN, EXCEPT, REFUSED, UNPROVEN = "proven", "proven except", "refused", "without a reference"
NUMBER, ORDER, BOUNDARY = "a number", "another order", "more than one boundary"
HEAD_SIZE = "hidden_size / num_attention_heads"
DEPTH = "num_hidden_layers"
Flat = dict[str, Any]  # a language model's effective settings, with dots in the names of nested ones


class Rule(Record):
    """A setting that gives a wrong file, or one that doesn't load, and that no other check refuses."""

    setting: str
    wrong: list[Any]  # kinds of value, as `kind` gives them
    right: Any = None  # the value that works
    same_as: str | None = None  # or the setting whose value does
    when: Flat = {}
    loads: bool = True


class Entry(Record):
    """One model_type, or what differs in it at the sizes that the runtime takes for a certain model."""

    architecture: str  # the class that was tried
    sizes: dict[str, list[int]] = {}  # the least and the most
    fault: str = ""  # why no config of it was found to be right
    silent: bool = False  # and nothing but the runtime shows that
    settings: Flat = {}  # a config that is right
    followed: dict[str, list[Any]] = {}  # other kinds of value that are right
    idle: list[str] = []  # those among them that changed nothing, and may matter beside another switch
    rules: list[Rule] = []
    refused: list[str] = []  # settings on which the converter or a check stops by itself


class Atlas(Stored):
    INDENT: ClassVar[int | None] = None

    commit: str
    transformers: str
    architectures: dict[str, str]  # each that the pin converts: its model_type here, or else why it has none
    families: dict[str, list[Entry]]  # by model_type; the first is for the usual sizes

    def text(self) -> str:
        """A line for each family and architecture, so that a diff shows what changed."""

        def lines(value: Any) -> str:
            if not isinstance(value, dict):
                return json.dumps(value)
            return "{\n" + ",\n".join(f"{json.dumps(key)}: {lines(value[key])}" for key in value) + "\n}"

        return lines({"format": self.format} | self.model_dump(mode="json", exclude_defaults=True)) + "\n"


@cache
def shipped() -> Atlas:
    return Atlas.read(ATLAS_FILE)


def is_per_layer(value: Any, depth: int) -> bool:
    """Whether it names each layer's kind."""
    return isinstance(value, list) and len(value) == depth > 1 and all(map(_names_a_kind, value))


def _names_a_kind(item: Any) -> bool:
    return isinstance(item, str) or (isinstance(item, int) and item in (0, 1))


def kind(value: Any, depth: int) -> Any:
    """Values of one kind take the same path through the code."""
    if is_per_layer(value, depth):
        return sorted(set(value))
    if isinstance(value, list):
        return NUMBER if value else None
    return NUMBER if type(value) in (int, float) and value else value
