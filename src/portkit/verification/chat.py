"""The chat check: conversations rendered by llama.cpp's engine and by transformers, as token ids."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from portkit.checkpoint.tokenizer import templates
from portkit.checkpoint.tokenizer.templates import VARIABLES
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.checks import FAILED, LIMITED, NOT_RUN, PASSED, Check, worst
from portkit.gguf_file.diff import contrast
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Engine, SpecialTokens
from portkit.verification.expected_tokens import expect_ids
from portkit.verification.tokens import TEMPLATE

QUESTION = {"role": "user", "content": "What is the weather in Zürich?"}
ANSWER = [{"role": "assistant", "content": "It is 12 °C.\nTake a coat."}, {"role": "user", "content": "And tomorrow?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Looks up the weather.", "parameters": CITY}}


@dataclass(frozen=True)
class Chat:
    label: str
    template: str  # its name
    messages: list[dict[str, str]]
    tools: list[dict[str, Any]]
    text: str = ""  # as transformers renders it


def conversations(vocabulary: Vocabulary) -> Iterator[Chat]:
    if "default" in vocabulary.templates:
        yield Chat("one turn", "default", [QUESTION], [])
        yield Chat("a system message", "default", [{"role": "system", "content": "Be brief."}, QUESTION], [])
        yield Chat("several turns", "default", [QUESTION, *ANSWER], [])
    name = "tool_use" if "tool_use" in vocabulary.templates else "default"
    if "tools" in vocabulary.templates.get(name, ""):
        yield Chat("tools", name, [QUESTION], [TOOL])


def check_chat(
    engine: Engine, model: GgufModel, specials: SpecialTokens, vocabulary: Vocabulary, chats: list[Chat]
) -> Check:
    """`chats` are those that transformers can render: a template may refuse a system message."""
    if not vocabulary.templates:
        return Check("chat", PASSED, "the source has no template", "equal")
    if not chats:
        return Check("chat", NOT_RUN, detail="transformers renders no plain conversation with it.")
    asked = [{"messages": chat.messages, "tools": chat.tools, "variables": VARIABLES} for chat in chats]
    answers, pieces = (
        engine.probe().vocabulary(model.first, chats=asked)["chats"],
        model.header.metadata["tokenizer.ggml.tokens"],
    )
    verdicts = [
        _judge(chat, answer, model, specials, vocabulary, pieces) for chat, answer in zip(chats, answers, strict=True)
    ]
    equal = sum(verdict.result == PASSED for verdict in verdicts)
    figures = {chat.label: verdict.result for chat, verdict in zip(chats, verdicts, strict=True)}
    return Check(
        "chat",
        worst(verdicts).result,
        f"{equal} of {len(chats)} conversations equal",
        "equal",
        worst(verdicts).reason,
        figures,
    )


def _judge(
    chat: Chat,
    answer: dict[str, Any],
    model: GgufModel,
    specials: SpecialTokens,
    vocabulary: Vocabulary,
    pieces: list[str],
) -> Check:
    stored = model.header.metadata.get(TEMPLATE if chat.template == "default" else f"{TEMPLATE}.{chat.template}", "")
    saved = vocabulary.templates[chat.template]
    handed = {f"{kind}_token": model.header.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")}
    given = {name: pieces[number] for name, number in handed.items() if number is not None and number < len(pieces)}
    lost = templates.tokens_used(
        saved, {name: text for name, text in vocabulary.named.items() if given.get(name) != text}
    )
    # If the file holds all that a file can, what is left is the engine's doing.
    blame = LIMITED if stored == templates.spelled_out(saved, lost) else FAILED
    if "error" in answer:
        blame = LIMITED if templates.as_saved(stored) == saved else FAILED
        return Check(
            "chat", blame, detail=f"llama.cpp's engine can't render the template: {_construct(answer['error'])}"
        )
    bos = given.get("bos_token") or vocabulary.named.get("bos_token", "")
    text, ids = ("" if specials.bos is None else pieces[specials.bos]) + answer["text"], answer["ids"]
    verdict = Check("chat", PASSED)
    if specials.bos is not None and text == bos + chat.text:
        verdict, ids = (
            Check("chat", LIMITED, detail="The runtime adds a BOS that transformers' chat prompt lacks."),
            ids[1:],
        )
    elif bos and bos + text == chat.text:
        return Check("chat", LIMITED, detail="transformers' chat prompt starts with a BOS that the runtime's lacks.")
    elif text != chat.text:
        cause = (
            f" It hands the template no {', '.join(lost)}; converting again mends that."
            if lost and blame == FAILED
            else ""
        )
        return Check(
            "chat",
            blame,
            detail=f"With {chat.label}, llama.cpp renders {contrast(text, chat.text)} in transformers.{cause}",
        )
    if vocabulary.text is None:
        return verdict
    (wanted,) = expect_ids(vocabulary, [chat.text])
    if ids == wanted.ids:
        return verdict
    if reason := next((each.reason for each in wanted.concessions if each.ids == ids), None):
        return Check(
            "chat",
            LIMITED,
            detail=f"{verdict.reason} The text is the same, and llama.cpp splits it otherwise: {reason}.".strip(),
        )
    return Check(
        "chat", FAILED, detail=f"With {chat.label}, the text is the same, and the ids are {contrast(ids, wanted.ids)}."
    )


def _construct(error: str) -> str:
    """The engine draws the template's line with a caret under it."""
    return " ".join(re.sub(r"^\s*(-{4,}|\^)\s*$", "", error, flags=re.MULTILINE).split())[:300]
