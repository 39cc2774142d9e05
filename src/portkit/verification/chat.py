"""The chat check: compares the token ids of conversations as llama.cpp and transformers render them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from portkit.checkpoint.tokenizer import templates
from portkit.checkpoint.tokenizer.templates import VARIABLES
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.checks import FAILED, LIMITED, NOT_RUN, PASSED, Check, worst
from portkit.gguf_file.diff import describe_difference
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Engine, SpecialTokens
from portkit.runtime.logs import shorten_template_error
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
    """Check that llama.cpp renders `chats` as transformers does. They exclude any that the template refuses."""
    if not vocabulary.templates:
        return Check("chat", PASSED, "the source has no template", "equal")
    if not chats:
        return Check("chat", NOT_RUN, detail="transformers renders no plain conversation with it.")
    requests = [{"messages": chat.messages, "tools": chat.tools, "variables": VARIABLES} for chat in chats]
    answers, pieces = (
        engine.probe().vocabulary(model.first, chats=requests)["chats"],
        model.header.metadata["tokenizer.ggml.tokens"],
    )
    verdicts = [
        _check_conversation(chat, answer, model, specials, vocabulary, pieces)
        for chat, answer in zip(chats, answers, strict=True)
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


def _check_conversation(
    chat: Chat,
    answer: dict[str, Any],
    model: GgufModel,
    specials: SpecialTokens,
    vocabulary: Vocabulary,
    pieces: list[str],
) -> Check:
    stored = model.header.metadata.get(TEMPLATE if chat.template == "default" else f"{TEMPLATE}.{chat.template}", "")
    saved = vocabulary.templates[chat.template]
    tokens = {f"{kind}_token": model.header.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")}
    passed = {name: pieces[number] for name, number in tokens.items() if number is not None and number < len(pieces)}
    missing = templates.tokens_used(
        saved, {name: text for name, text in vocabulary.named.items() if passed.get(name) != text}
    )
    # If the file stores the best template that a GGUF can, any difference is a limit of llama.cpp's template engine.
    on_mismatch = LIMITED if stored == templates.spelled_out(saved, missing) else FAILED
    if "error" in answer:
        cause = shorten_template_error(answer["error"])
        fault = f"With {chat.label}, llama.cpp's engine can't render the template: {cause}"
        if chat.tools and templates.as_saved(stored) == saved:  # chatting still works
            return Check("chat", LIMITED, detail=fault)
        return Check("chat", FAILED, detail=f"{fault} Rewrite that part of the source's template.")
    bos = passed.get("bos_token") or vocabulary.named.get("bos_token", "")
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
        on_mismatch = FAILED if QUESTION["content"] in chat.text and QUESTION["content"] not in text else on_mismatch
        cause = (
            f" It passes the template no {', '.join(missing)}; converting again fixes that."
            if missing and on_mismatch == FAILED
            else ""
        )
        return Check(
            "chat",
            on_mismatch,
            detail=f"With {chat.label}, llama.cpp renders {describe_difference(text, chat.text)} in transformers."
            + cause,
        )
    if vocabulary.text is None:
        return verdict
    (expected,) = expect_ids(vocabulary, [chat.text])
    if ids == expected.ids:
        return verdict
    if reason := next((each.reason for each in expected.concessions if each.ids == ids), None):
        return Check(
            "chat",
            LIMITED,
            detail=f"{verdict.reason} The text is the same, and llama.cpp splits it differently: {reason}.".strip(),
        )
    return Check(
        "chat",
        FAILED,
        detail=f"With {chat.label}, the text is the same, and the ids are {describe_difference(ids, expected.ids)}.",
    )
