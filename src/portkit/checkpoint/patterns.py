"""Looks up peft's rank_pattern and alpha_pattern: the first regex that matches the end of a module's name wins."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

NAME = re.compile(r"(\^?)((?:\w|\\?\.)+)\$?")  # a plain name; an unescaped dot matches any character


class Patterns:
    """An index of `patterns`. Trainers list every module, so plain names use a dict; only real regexes are scanned."""

    def __init__(self, patterns: Mapping[str, Any] | None) -> None:
        self.values, self.keys = patterns or {}, list(patterns or ())
        self.expressions: dict[int, re.Pattern[str]] = {}
        # Keyed by whether the pattern starts with ^, its length, and the positions of its wildcard dots.
        self.names: dict[tuple[bool, int, tuple[int, ...]], dict[str, int]] = defaultdict(dict)
        for number, key in enumerate(self.keys):
            if match := NAME.fullmatch(key):
                parts = re.findall(r"\\?.", match[2])
                form = (bool(match[1]), len(parts), tuple(i for i, part in enumerate(parts) if part == "."))
                self.names[form].setdefault(match[2].replace("\\", ""), number)
            else:
                self.expressions[number] = re.compile(rf"(.*\.)?({key})$")

    def key(self, module: str) -> str | None:
        first = next((i for i, each in self.expressions.items() if each.match(module)), len(self.keys))
        for (anchored, length, dots), names in self.names.items():
            if length == len(module) or (not anchored and length < len(module) and module[-length - 1] == "."):
                end = list(module[-length:])
                for at in dots:
                    end[at] = "."
                first = min(first, names.get("".join(end), first))
        return self.keys[first] if first < len(self.keys) else None

    def get(self, module: str, default: Any) -> Any:
        return default if (key := self.key(module)) is None else self.values[key]


def pattern_value(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """Return the value in `patterns` for the name `module`, or `default`. For many modules, reuse a `Patterns`."""
    return Patterns(patterns).get(module, default)
