"""Renders conversations through a checkpoint's chat template, in transformers. It runs in a worker."""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.sentence_modules import SETTINGS
from portkit.checkpoint.staging import stage
from portkit.checkpoint.tokenizer.templates import VARIABLES
from portkit.checkpoint.tokenizer.vocabulary import bare_tokenizer
from portkit.errors import InputError, first_line


def chat_tokenizer(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> tuple[Any, dict[str, str]]:
    """Return a tokenizer that renders chats, and any special tokens that must be passed to it as template variables."""
    assert checkpoint.vocabulary
    folder = stage(replace(checkpoint, weights={}, derived=False), scratch / "tokenizer", trust_remote_code)
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code), {}
    except Exception:  # a class that this transformers lacks; any other renders alike
        return transformers.PreTrainedTokenizerFast(tokenizer_object=bare_tokenizer()), checkpoint.vocabulary.named


def render(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool, entries: list[Any]) -> list[str]:
    """Return a text for each entry: a conversation is rendered with the chat template, and a text stays as it is."""
    if not checkpoint.vocabulary or not (templates := checkpoint.vocabulary.templates):
        raise InputError(
            "The calibration file has conversations, and this model has no chat template. Give plain texts."
        )
    (tokenizer, named), texts = chat_tokenizer(checkpoint, scratch, trust_remote_code), []
    options = {"chat_template": templates.get("default") or next(iter(templates.values())), **named, **VARIABLES}
    render_turns = partial(tokenizer.apply_chat_template, tokenize=False, **options)
    for number, entry in enumerate(entries, 1):
        try:
            texts.append(entry if isinstance(entry, str) else _render_conversation(entry, render_turns))
        except Exception as error:
            raise InputError(
                f"The chat template refuses entry {number} of the calibration file: {first_line(error)} Fix it."
            ) from error
    return texts


def _render_conversation(turns: list[dict[str, Any]], render_turns: Callable[[Any], str]) -> str:
    """Render with each turn's content as a string, or else as a list of parts, which multimodal templates expect."""
    prompt = next((turn["content"] for turn in turns if turn["role"] == "user"), turns[-1]["content"])
    word = max(re.findall(r"[A-Za-z0-9]+", prompt) or prompt.split(), key=len, default="")
    try:
        if word in (text := render_turns(turns)):
            return text
        failure: Exception = ValueError("it leaves out the turns' text. Check the names of their roles.")
    except Exception as error:
        failure = error
    with suppress(Exception):
        text = render_turns([turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns])
        if word in text and "'type': 'text'" not in text:
            return text
    raise failure


def pair_prompt(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> str:
    """Return the text that sentence-transformers' CrossEncoder makes of a pair, with {query} and {document} in it."""
    assert checkpoint.vocabulary
    module, whole = (json.loads(checkpoint.texts.get(name, "{}")) for name in ("sentence_bert_config.json", SETTINGS))
    instruction = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
    template, modalities = checkpoint.vocabulary.templates.get("default"), module.get("modality_config")
    if not template or (modalities and "message" not in modalities):
        layout, decode = (
            checkpoint.vocabulary.pairing(),
            partial(checkpoint.vocabulary.tokenizer.decode, skip_special_tokens=False),
        )
        return (
            f"{decode(layout.before)}{instruction}{{query}}{decode(layout.between)}{{document}}{decode(layout.after)}"
        )
    tokenizer, named = chat_tokenizer(checkpoint, Path(tempfile.mkdtemp(dir=scratch)), trust_remote_code)
    options = {
        "chat_template": template,
        **named,
        **((module.get("processing_kwargs") or {}).get("chat_template") or {}),
    }
    turns = [{"role": "system", "content": instruction}] * bool(instruction)
    turns += [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    text = ""
    with suppress(Exception):
        render_turns = partial(tokenizer.apply_chat_template, tokenize=False, **options)
        text = _render_conversation(turns, render_turns)
    if "{query}" not in text or "{document}" not in text:
        raise InputError(
            "This reranker's chat template doesn't render the roles query and document, so its prompt is unknown. "
            "Save it with the template that it was trained with."
        )
    return text
