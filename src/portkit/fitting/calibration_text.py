"""Reads the calibration text: portkit's own, or a file of plain text or of JSONL with texts or conversations."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.conversion.context import ConversionContext
from portkit.errors import InputError
from portkit.fitting.passages import PASSAGE
from portkit.system import worker
from portkit.system.text import read_text
from portkit.system.workspace import workspace

if TYPE_CHECKING:
    from portkit.reference import chat_rendering
else:
    chat_rendering = worker.module("portkit.reference.chat_rendering")

DEFAULT_TEXT = Path(__file__).with_name("calibration.txt")  # written for portkit, by a language model
Conversation = list[dict[str, Any]]
SPEAKERS = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*"')
DOCUMENT_START = re.compile(r'\s*\[\s*(\[\s*)?\{\s*"')  # a JSON list of records, which may be spread over lines
FORMS = 'a string, {"text": ...}, {"messages": [{"role": ..., "content": ...}]}, or such a list of messages'


def too_short(tokens: int, length: int) -> InputError:
    return InputError(
        f"The calibration text is too short: it has {tokens:,} tokens, and needs at least {2 * length:,}, "
        f"or about {9 * length:,} characters of English. Give a longer one, or leave out --calibration."
    )


def calibration_text(context: ConversionContext) -> str:
    """Return the whole text, with its conversations rendered by the model's chat template."""
    path, checkpoint = context.options.calibration, context.checkpoint
    texts = _render(context, read_calibration(path)) if path and path != DEFAULT_TEXT else _own_texts(context)
    text = "\n\n".join(texts).rstrip().encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    max_length = checkpoint.settings.get("max_position_embeddings")
    if checkpoint.vocabulary and checkpoint.vocabulary.text and type(max_length) is int:  # fail before converting
        count = len(checkpoint.vocabulary.tokenizer.encode(text[: 1000 * PASSAGE], add_special_tokens=False).ids)
        if count < 2 * min(PASSAGE, max_length) - 1:
            raise too_short(count, min(PASSAGE, max_length))
    return text


def _render(context: ConversionContext, entries: list[str | Conversation]) -> list[str]:
    if all(isinstance(entry, str) for entry in entries):
        return list(map(str, entries))
    with workspace() as scratch:
        trust = context.options.trust_remote_code
        return context.worker().run(chat_rendering.render, context.checkpoint, scratch, trust, entries)


def _own_texts(context: ConversionContext) -> list[str]:
    """Return portkit's own texts. Its conversations stay as they are written unless the chat template takes them."""
    texts, vocabulary = read_text(DEFAULT_TEXT).split("\n\n* * *\n\n"), context.checkpoint.vocabulary

    def parse(text: str) -> str | Conversation:
        before, *parts = re.split(r"^(User|Assistant): ", text, flags=re.MULTILINE)
        turns = zip(parts[::2], parts[1::2], strict=True)
        return text if before else [{"role": role.lower(), "content": content.strip()} for role, content in turns]

    with suppress(InputError):
        return _render(context, list(map(parse, texts))) if vocabulary and vocabulary.templates else texts
    return texts


def read_calibration(path: Path) -> list[str | Conversation]:
    """Return the file's texts and conversations. It is read as JSON if its suffix or most of its lines say so."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to --calibration.")
    text, name = read_text(path), path.name
    if "\0" in text:
        raise InputError(f"{name} is not text. Give --calibration plain text or JSONL, and --imatrix an imatrix.")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    named_json = name.lower().endswith((".jsonl", ".json", ".ndjson"))
    records = sum(bool(RECORD_START.match(line)) for line in lines.values())
    is_json = named_json or (records and 2 * records >= len(lines))
    if not is_json and not DOCUMENT_START.match(text):
        return [text]
    with suppress(ValueError, RecursionError):
        document = json.loads(text)
        items = document if isinstance(document, list) and not all(map(_is_turn, document)) else [document]
        return [_entry(each, f"{name}, item {number}") for number, each in enumerate(items, 1)]
    if not is_json and text[: text.find("{")].count("\n") == 0:  # prose that only begins like JSON
        return [text]
    entries = []
    for number, line in lines.items():
        try:
            entries.append(_entry(json.loads(line), f"{name}, line {number}"))
        except (ValueError, RecursionError) as error:
            advice = "Fix or remove that line" + (", or name plain text *.txt." if named_json else ".")
            raise InputError(f"{name}, line {number} is not valid JSON. {advice}") from error
    return entries


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _entry(value: Any, where: str) -> str | Conversation:
    if isinstance(value, str):
        return value
    record = {"messages": value} if isinstance(value, list) else value if isinstance(value, dict) else {}
    forms = {key: record[key] for key in ("text", "messages", "conversations", "conversation") if record.get(key)}
    match record:
        case {"prompt": str(prompt), "completion": str(completion)}:
            forms["prompt"] = prompt + completion
        case {"prompt": [*prompt], "completion": [*completion]}:
            forms["prompt"] = prompt + completion
    if len(forms) > 1:
        raise InputError(f"{where} has both {' and '.join(list(forms)[:2])}. Remove the one that isn't to be used.")
    match list(forms.items()):
        case [("text" | "prompt", str(text))]:
            return text
        case [(key, [_, *_] as turns)] if key != "text":
            conversation = [_turn(each, where) for each in turns]
            if not any(turn["content"].strip() for turn in conversation):
                raise InputError(f"{where} has no text in any of its turns. Remove it.")
            return conversation
        case [] if record.get("text") == "":
            return ""
    raise InputError(f"{where} must be {FORMS}. Fix it.")


def _turn(value: Any, where: str) -> dict[str, Any]:
    """Return a turn whose content is a string, which is what a text model's chat template expects."""
    match value:
        case {"from": str(speaker), "value": str(content)}:
            return {"role": SPEAKERS.get(speaker, speaker), "content": content}
        case {"role": str(), "content": str()}:
            return dict(value)
        case {"role": str(), "content": [_, *_] as parts}:
            return {**value, "content": "".join(_text_of(part, where) for part in parts)}
        case {"role": str(), "tool_calls": [_, *_]} if not value.get("content"):
            return {**value, "content": ""}
        case {"role": str(role)}:
            raise InputError(f'{where} has a {role} turn with no text in "content". Put the turn\'s text there.')
    raise InputError(f"{where} must be {FORMS}. Fix it.")


def _text_of(part: Any, where: str) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    raise InputError(f"{where} has a content part that is not text, such as an image. Remove it.")
