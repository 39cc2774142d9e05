"""Gives a checkpoint a fine-tune's tokenizer, chat template and stop tokens."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from portkit.checkpoint.model import Adapter, ChatChanges, Checkpoint
from portkit.checkpoint.read import vocabulary_from
from portkit.checkpoint.small_files import GENERATION, is_tokenizer_file

TOKENIZER = "tokenizer_config.json"
TEMPLATE_FILE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")


def with_adapters_tokenizer(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Return the base with the tokenizer saved with the adapter, which has the fine-tune's tokens and template."""
    tuned = {name: path for name, path in adapter.files.items() if is_tokenizer_file(name) or name == GENERATION}
    if not tuned:
        return apply_chat_changes(base)
    has_vocab = any(name in tuned for name in ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"))
    has_template = any(map(TEMPLATE_FILE.fullmatch, tuned)) or "chat_template" in _document(adapter.texts, TOKENIZER)
    kept = _without(base, lambda name: has_vocab and is_tokenizer_file(name))
    kept = _without(kept, TEMPLATE_FILE.fullmatch) if has_template else kept
    texts = kept.texts | {name: adapter.texts[name] for name in tuned if name in adapter.texts}
    return apply_chat_changes(
        replace(base, files=kept.files | tuned, texts=texts, vocabulary=vocabulary_from(base, texts))
    )


def apply_chat_changes(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its `chat_changes` written into its texts, as if it had been saved with them."""
    if (changes := checkpoint.chat_changes) == ChatChanges():
        return checkpoint
    if changes.template is not None:
        checkpoint = _without(checkpoint, TEMPLATE_FILE.fullmatch)
    texts = dict(checkpoint.texts)
    if changes.template is not None:
        texts["chat_template.jinja"] = changes.template
        if (config := _document(texts, TOKENIZER)).pop("chat_template", None):
            texts[TOKENIZER] = json.dumps(config)
    if changes.stops:
        stated = (config := _document(texts, GENERATION)).get("eos_token_id")
        stops = [each for each in (stated if isinstance(stated, list) else [stated]) if each is not None]
        texts[GENERATION] = json.dumps(config | {"eos_token_id": [*stops, *changes.stops]})
    return replace(checkpoint, texts=texts, vocabulary=vocabulary_from(checkpoint, texts))


def _document(texts: dict[str, str], name: str) -> dict[str, Any]:
    return dict(json.loads(texts.get(name, "{}")))


def _without(checkpoint: Checkpoint, is_dropped: Callable[[str], object]) -> Checkpoint:
    files = {name: path for name, path in checkpoint.files.items() if not is_dropped(name)}
    return replace(
        checkpoint, files=files, texts={name: text for name, text in checkpoint.texts.items() if not is_dropped(name)}
    )
