"""Reads a calibration file: plain text, or JSONL of texts or conversations."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from portkit.errors import InputError
from portkit.system.text import read_text

DEFAULT = Path(__file__).with_name("calibration.txt")  # written for portkit, by a language model
Conversation = list[dict[str, Any]]
SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
FORMS = 'a string, {"text": ...}, {"messages": [{"role": ..., "content": ...}]}, or such a list of messages'


def read_calibration(path: Path | None) -> list[str | Conversation]:
    """It is JSON by its suffix, or if every line is an object."""
    if path and not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to --calibration.")
    text, name = read_text(path or DEFAULT), (path or DEFAULT).name
    if "\0" in text:
        raise InputError(f"{name} is not text. Give --calibration plain text or JSONL, and --imatrix a matrix.")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if name.lower().endswith(".json"):
        with suppress(ValueError, RecursionError):
            if isinstance(whole := json.loads(text), list):
                return [_entry(each, f"{name}, item {number}") for number, each in enumerate(whole, 1)]
    if not name.lower().endswith((".jsonl", ".json", ".ndjson")) and not all(map(_is_object, lines.values())):
        return [text]
    entries = []
    for number, line in lines.items():
        try:
            entries.append(_entry(json.loads(line), f"{name}, line {number}"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name}, line {number} is not valid JSON. Mend it, or name plain text *.txt.") from error
    return entries


def _is_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(line), (dict, list))
    return False


def _entry(value: Any, where: str) -> str | Conversation:
    match value:
        case str(text) | {"text": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case [_, *_] as turns:
            return [_turn(each, where) for each in turns]
        case {"messages": [_, *_] as turns} | {"conversations": [_, *_] as turns} | {"conversation": [_, *_] as turns}:
            return [_turn(each, where) for each in turns]
    raise InputError(f"{where} must be {FORMS}. Mend it.")


def _turn(value: Any, where: str) -> dict[str, Any]:
    match value:
        case {"role": str()}:
            return dict(value)
        case {"from": str(speaker), "value": str(content)}:
            return {"role": SPEAKERS.get(speaker, speaker), "content": content}
    raise InputError(f"{where} must be {FORMS}. Mend it.")
