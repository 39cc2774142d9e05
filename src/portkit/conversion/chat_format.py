"""Applies --chat-template and --stop-token, and adds the token that ends an assistant's turn to the stop tokens."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.model import ChatChanges
from portkit.checkpoint.tokenizer.comparing import describe_splitting_difference
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.checkpoint.tuning import apply_chat_changes, with_adapters_tokenizer
from portkit.conversion.context import ConversionContext
from portkit.errors import InputError
from portkit.system import worker
from portkit.system.text import parse_object, read_text
from portkit.system.worker import Worker
from portkit.upstream import quirks
from portkit.upstream.sync import ensure_tree

if TYPE_CHECKING:
    from portkit.reference import chat_templates
else:
    chat_templates = worker.module("portkit.reference.chat_templates")


def with_chat_changes(context: ConversionContext, checkpoint: Checkpoint, announce: bool) -> Checkpoint:
    """Return the checkpoint with its chat changes. With an adapter, they apply once it has that tokenizer."""
    options, adapter, warn = context.options, context.adapter_to_merge, context.findings.warn
    tuned = with_adapters_tokenizer(checkpoint, adapter) if adapter and checkpoint.vocabulary else checkpoint
    if not (vocabulary := tuned.vocabulary) or not checkpoint.vocabulary:
        if options.chat_template or options.stop_tokens:
            raise InputError(
                "--chat-template and --stop-token need a tokenizer in transformers' layout. Leave them out."
            )
        return checkpoint
    if announce and adapter and (difference := describe_splitting_difference(checkpoint.vocabulary, vocabulary)):
        warn(
            f"{difference} The output has the adapter's, which the fine-tune was probably trained with, since "
            "transformers 5 drops such steps as it loads a tokenizer. If it wasn't, copy the base's steps into the "
            "adapter's tokenizer.json."
        )
    template = _read_template(options.chat_template, vocabulary) if options.chat_template else None
    stops = [token_id(text, vocabulary) for text in options.stop_tokens]
    if (rows := tuned.settings.get("vocab_size")) and not adapter and any(stop >= rows for stop in stops):
        raise InputError("The model has no embedding row for that --stop-token, so it can't produce it. Leave it out.")
    if kind.kind_of(tuned) == kind.GENERATION:
        vocabulary = replace(vocabulary, templates={"default": template}) if template else vocabulary
        stops += _missing_stop(context, replace(vocabulary, stops=(*vocabulary.stops, *stops)), announce)
    changes = ChatChanges(template, tuple(stop for stop in dict.fromkeys(stops) if stop not in vocabulary.stops))
    checkpoint = replace(checkpoint, chat_changes=changes)
    return checkpoint if adapter else apply_chat_changes(checkpoint)


def _missing_stop(context: ConversionContext, vocabulary: Vocabulary, announce: bool) -> list[int]:
    """Return the id of the token that ends a turn, if llama.cpp would not stop at it."""
    text, number = turn_end(vocabulary) or ("", None)
    if number is None or number in vocabulary.stops:
        return []
    if text in quirks.hardcoded_stops(ensure_tree(context.commit, context.reporter)):
        return []
    if announce:
        context.findings.warn(
            f"The chat template ends a turn with {text} (id {number}), which the source doesn't list as a stop token. "
            "portkit adds it to the stop tokens, or the model would talk on."
        )
    return [number]


def turn_end(vocabulary: Vocabulary) -> tuple[str, int] | None:
    """Return the text and the id of the token that ends an assistant's turn, if the chat template has one."""
    if "default" not in vocabulary.templates or not vocabulary.added:
        return None
    added = {token["content"]: token for token in vocabulary.added}
    texts = Worker().run(chat_templates.closing_tokens, vocabulary.templates, vocabulary.named, list(added))
    # A tag such as </answer> may come before the token that really ends the turn.
    best = max(texts, key=lambda text: (added[text]["id"] in vocabulary.stops, added[text]["special"]), default=None)
    return (best, added[best]["id"]) if best else None


def token_id(text: str, vocabulary: Vocabulary) -> int:
    ids = [token["id"] for token in vocabulary.added if token["content"] == text]
    if not ids and vocabulary.text and text == text.encode(errors="replace").decode():
        ids = vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) != 1:
        raise InputError(
            f"--stop-token {text!a} is not one token of this model, and a GGUF stops only at whole tokens. "
            "Check its spelling, or give it to the runtime as a stop string."
        )
    return int(ids[0])


def _read_template(path: Path, vocabulary: Vocabulary) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to --chat-template.")
    text = read_text(path)
    template = parse_object(text, str(path)).get("chat_template") if path.suffix.lower() == ".json" else text
    if not isinstance(template, str):
        raise InputError(f"{path} has no single chat_template. Give --chat-template a file that holds only the Jinja.")
    if reason := Worker().run(chat_templates.why_unusable, {"default": template}, vocabulary.named):
        raise InputError(f"{path} is not a Jinja chat template that works: {reason.rstrip('.')}. Fix it.")
    return template
