"""Builds the parts of a Markdown page, in which a user's text stays text."""

import re
from urllib.parse import quote


def plain(text: str) -> str:
    """Escape text so that Markdown shows it literally, on one line."""
    text = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    return re.sub(r"[&<>\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda match: f"&#{ord(match[0])};", text)


def code_block(command: str, language: str = "sh") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", command))])
    return f"{fence}{language}\n{command}\n{fence}"


def table(*rows: list[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def link(name: str) -> str:
    return f"[{plain(name)}]({quote(name)})"


def hub_link(repo: str) -> str:
    return f"[{plain(repo)}](https://huggingface.co/{quote(repo)})"
