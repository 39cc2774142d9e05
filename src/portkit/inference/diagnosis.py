"""Finds what is wrong with a GGUF from its header alone, with no source to compare it with."""

import re
from dataclasses import dataclass, field

from portkit.checkpoint import kind
from portkit.checkpoint.ggufs import TEMPLATE, vocabulary_of
from portkit.checkpoint.tokenizer import turns
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.errors import ConversionError, OutOfResources, list_some
from portkit.gguf_file.model import GgufModel
from portkit.runtime.logs import shorten_template_error
from portkit.runtime.probe import ProbeEngine

REPAIR = "`portkit repair` can mend that"
LOOKS_SPECIAL = re.compile(r"<.+>|\[.+\]")  # older files don't mark tokens such as </s> as special


@dataclass
class Diagnosis:
    loads: bool = False
    stops: list[int] = field(default_factory=list)  # the ids at which llama.cpp stops
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def diagnose(probe: ProbeEngine, model: GgufModel) -> Diagnosis:
    header, loading = model.header, probe.load_header(model.first)
    vocabulary = vocabulary_of(header)
    result = Diagnosis(loading.loaded, list(vocabulary.stops))
    if not loading.loaded:
        result.problems.append(f"It doesn't load in llama.cpp: {loading.failure}")
    if header.metadata.get("tokenizer.ggml.model") == "gpt2" and "tokenizer.ggml.pre" not in header.metadata:
        result.warnings.append(f"It names no pre-tokenizer, so text may be split otherwise than in training. {REPAIR}.")
    if kind.kind_of_file(model) == kind.GENERATION:
        _check_eos(vocabulary, result)
        try:
            _check_chat(probe, model, vocabulary, result)
        except OutOfResources:
            raise
        except ConversionError as error:
            result.problems += [f"Its chat template doesn't render: {error}"] * loading.loaded
    return result


def _check_eos(vocabulary: Vocabulary, result: Diagnosis) -> None:
    """Warn if the EOS is ordinary text. A config's default id, 2, is "#" in many vocabularies."""
    text = vocabulary.named.get("eos_token")
    if text and not LOOKS_SPECIAL.fullmatch(text) and all(token["content"] != text for token in vocabulary.added):
        result.warnings.append(f"Its EOS is the ordinary token {text!r}, so answers may be cut short. {REPAIR}.")


def _check_chat(probe: ProbeEngine, model: GgufModel, vocabulary: Vocabulary, result: Diagnosis) -> None:
    has_template = TEMPLATE in model.header.metadata
    samples = [(turns.MESSAGES[:1], True), *turns.SAMPLES] * has_template
    requests = [{"messages": messages, "tools": [], "variables": {}, "prompts": each} for messages, each in samples]
    answer = probe.vocabulary(model.first, chats=requests)
    result.stops = answer["model"]["stops"]
    if not has_template:
        return
    first, *others = answer["chats"]
    if "error" in first or turns.QUESTION not in first["text"]:
        cause = shorten_template_error(first.get("error", "it leaves out the user's message."))
        result.problems.append(f"Its chat template doesn't render: {cause} {REPAIR}, with --chat-template.")
        return
    ids = {token["content"]: token["id"] for token in vocabulary.added}
    closing = turns.closing_tokens([each.get("text", "") for each in others], list(ids))
    if not closing:
        result.warnings.append("Its chat template ends a turn with no special token, so the model may talk on.")
    elif not any(ids[text] in result.stops for text in closing):
        result.problems.append(
            f"Its turns never end: the chat template closes them with {list_some(closing)}, at which llama.cpp doesn't "
            f"stop. {REPAIR}."
        )
