"""Summarizes the atlas as one verdict for each architecture, for `portkit architectures` and the docs."""

from dataclasses import dataclass
from itertools import groupby

from portkit.upstream.atlas import Atlas, shipped_atlas

PROVEN, EXCEPT, REFUSED, UNPROVEN = VERDICTS = "proven", "proven except", "refused", "without a reference"
MARK = "<!-- `make atlas` writes everything below. -->\n"


@dataclass(frozen=True)
class Architecture:
    name: str
    model_type: str | None  # of the language model that was tested
    verdict: str
    settings: tuple[str, ...] = ()  # the settings for which some values are refused
    reason: str = ""

    @property
    def detail(self) -> str:
        return ", ".join(self.settings) or self.reason


def architectures() -> list[Architecture]:
    """Return each architecture that the pinned llama.cpp converts, with its verdict on tiny random-weight models."""
    return rows(shipped_atlas())


def rows(atlas: Atlas) -> list[Architecture]:
    return [_row(name, family, atlas) for name, family in atlas.architectures.items()]


def _row(name: str, family: str, atlas: Atlas) -> Architecture:
    if not (entries := atlas.families.get(family)):
        return Architecture(name, None, UNPROVEN, reason=family)
    if entries[0].untried or entries[0].fault:
        reason = entries[0].untried or entries[0].fault
        return Architecture(name, family, REFUSED if entries[0].fault else UNPROVEN, reason=reason)
    settings = tuple(sorted({key for entry in entries for key in entry.exceptions}))
    return Architecture(name, family, EXCEPT if settings else PROVEN, settings)


def tally(entries: list[Architecture]) -> str:
    return ", ".join(f"{sum(each.verdict == verdict for each in entries)} {verdict}" for verdict in VERDICTS)


def changes(before: Atlas, after: Atlas) -> dict[str, str]:
    old, new = ({each.name: each for each in rows(atlas)} for atlas in (before, after))
    by_name = {name: _change(old.get(name), new.get(name)) for name in sorted(old | new)}
    return {name: change for name, change in by_name.items() if change}


def _change(old: Architecture | None, new: Architecture | None) -> str:
    if not old or not new:
        return f"new: {new.verdict} {new.detail}".strip() if new else "no longer converts"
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
    lines = [f"At llama.cpp {atlas.commit[:9]}, with transformers {atlas.transformers}: {tally(all_rows)}."]
    for verdict in VERDICTS:
        chosen = sorted((each for each in all_rows if each.verdict == verdict), key=_group)
        heading = "Settings" if verdict in (PROVEN, EXCEPT) else "Reason"
        lines += ["", f"## {verdict.capitalize()}", "", f"| Architecture | {heading} |", "|---|---|"] if chosen else []
        for alike in (list(group) for _, group in groupby(chosen, _group)):
            names = ", ".join(each.name for each in alike)
            lines.append(f"| {names} | {_escape_markdown(alike[0].detail) or 'all that were tried'} |")
    return current.partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n"


def _group(row: Architecture) -> tuple[bool, str]:
    return not row.model_type, row.model_type or row.reason


def _escape_markdown(text: str) -> str:
    return text.translate({ord(sign): f"\\{sign}" for sign in "|<*[`"})
