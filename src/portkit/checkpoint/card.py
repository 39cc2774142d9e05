"""Parses a model card's front matter into strings and lists, and keeps only what may be published."""

from typing import Any

import yaml

from portkit.checkpoint.privacy import public_card_fields
from portkit.checkpoint.source import Source
from portkit.errors import InputError, first_line

LISTS = ("tags", "language", "languages", "datasets", "dataset", "base_model", "base_models")
EMPTY = ("", "null", "~")
MAX_FRONT_MATTER = 2**20


def front_matter(text: str) -> tuple[dict[str, Any], str]:
    """Return a card's front matter fields, as strings and lists of strings, and the text after them."""
    lines = text.split("\n")
    if lines[0].strip() != "---":
        return {}, text
    end = next((i for i, line in enumerate(lines) if i and line.strip() == "---"), None)
    if end is None or len(block := "\n".join(lines[1:end])) > MAX_FRONT_MATTER:
        raise InputError("README.md: its front matter has no closing `---`.")
    try:
        # BaseLoader keeps every value a string, so `no` stays Norwegian and `1.0` a version.
        document = yaml.load(block.replace("\t", "  "), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"README.md: its front matter is not valid YAML ({first_line(error)}).") from error
    fields = {}
    for key, value in document.items() if isinstance(document, dict) else ():
        items = value if isinstance(value, list) else [value]
        if kept := [item for item in items if isinstance(item, str) and item not in EMPTY]:
            fields[key] = kept if key in LISTS else ",".join(kept)
    return fields, "\n".join(lines[end + 1 :])


def card_text(fields: dict[str, Any], body: str) -> str:
    front = yaml.safe_dump(fields, default_style='"', width=MAX_FRONT_MATTER)
    return f"---\n{front}---\n{body}"


def clean_card(text: str, source: Source) -> str:
    """Return the card with only the front matter that may be published."""
    fields, body = front_matter(text)
    return card_text(public_card_fields(fields, source), body)
