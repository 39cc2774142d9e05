"""Summarizes the atlas as one verdict for each architecture, for `portkit architectures` and the docs."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from portkit.upstream import quirks
from portkit.upstream.atlas import Atlas, shipped_atlas

PROVEN, EXCEPT, REFUSED, UNPROVEN = "proven", "proven except", "refused", "without a reference"
RIGHT, RIGHT_IF, WRONG, UNTRIED = USUAL = "right", "right with one change", "wrong or refused", "not tried"
MARK = "<!-- `make atlas` writes everything below. -->\n"


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str | None  # of the language model that was tested
    verdict: str
    settings: tuple[str, ...] = ()  # the settings for which some values are refused
    reason: str = ""
    needs: tuple[str, ...] = ()  # the settings, as `key = value`, in which a right config differs from the default

    @property
    def usual_config(self) -> str:
        """Whether transformers' default config, at tiny sizes, converts to a file that computes the same."""
        return {REFUSED: WRONG, UNPROVEN: UNTRIED}.get(self.verdict, RIGHT_IF if self.needs else RIGHT)

    @property
    def detail(self) -> str:
        needs = f"needs {', '.join(self.needs)}; " if self.needs else ""
        return self.reason or needs + (", ".join(self.settings) or "none")


def architectures() -> list[Architecture]:
    """Return each architecture that the pinned llama.cpp converts, with its verdict on tiny random-weight models."""
    return rows(shipped_atlas())


def rows(atlas: Atlas) -> list[Architecture]:
    return [_row(name, family, atlas) for name, family in atlas.architectures.items()]


def _row(name: str, family: str, atlas: Atlas) -> Architecture:
    if not (entries := atlas.families.get(family)):
        return Architecture(name, None, UNPROVEN, reason=family)
    if family in quirks.CANNOT_EXPRESS:
        return Architecture(name, family, REFUSED, reason=quirks.CANNOT_EXPRESS[family])
    if entries[0].untried or entries[0].fault:
        reason = entries[0].untried or entries[0].fault
        return Architecture(name, family, REFUSED if entries[0].fault else UNPROVEN, reason=reason)
    settings = tuple(sorted({key for entry in entries for key in entry.exceptions}))
    needs = tuple(f"{key} = {json.dumps(value)}" for key, value in entries[0].needs.items())
    return Architecture(name, family, EXCEPT if settings else PROVEN, settings, needs=needs)


def tally(entries: list[Architecture]) -> str:
    counts = Counter(each.usual_config for each in entries)
    return "the usual config is " + ", ".join(f"{result} for {counts[result]}" for result in USUAL if counts[result])


def changes(before: Atlas, after: Atlas) -> dict[str, str]:
    old, new = ({each.name: each for each in rows(atlas)} for atlas in (before, after))
    by_name = {name: _change(old.get(name), new.get(name)) for name in sorted(old | new)}
    return {name: change for name, change in by_name.items() if change}


def _change(old: Architecture | None, new: Architecture | None) -> str:
    if not old or not new:
        return f"new: {new.verdict} {new.detail}".removesuffix(" none") if new else "no longer converts"
    if {old.verdict, new.verdict} <= {PROVEN, EXCEPT}:
        differences = {
            "now refuses": {*new.settings} - {*old.settings},
            "now follows": {*old.settings} - {*new.settings},
        }
        return "; ".join(f"{label} {', '.join(sorted(keys))}" for label, keys in differences.items() if keys)
    return f"was {old.verdict}, and is now {new.verdict}: {new.detail}" if old.verdict != new.verdict else ""


def render_page(atlas: Atlas, current: str) -> str:
    """Return the docs page `current` with its tables regenerated from the atlas."""
    all_rows = rows(atlas)
    lines = [f"At llama.cpp {atlas.commit[:9]}, with transformers {atlas.transformers}, {tally(all_rows)}."]
    for result in USUAL:
        chosen = sorted((each for each in all_rows if each.usual_config == result), key=_group)
        heading = "Settings of which some other values are refused" if result in (RIGHT, RIGHT_IF) else "Reason"
        lines += ["", f"## {result.capitalize()}", "", f"| Architecture | {heading} |", "|---|---|"] if chosen else []
        for alike in (list(group) for _, group in groupby(chosen, _group)):
            names = ", ".join(each.name for each in alike)
            lines.append(f"| {names} | {_escape_markdown(alike[0].detail)} |")
    return current.partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n"


def _group(row: Architecture) -> tuple[bool, str]:
    return not row.model_type, row.model_type or row.reason


def _escape_markdown(text: str) -> str:
    return text.translate({ord(sign): f"\\{sign}" for sign in "|<*[`"})
