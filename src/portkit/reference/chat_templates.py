"""Renders chat templates with transformers' engine, and finds the token that ends a turn. It runs in a worker."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from portkit.checkpoint.tokenizer import turns
from portkit.errors import InputError, first_line

MOST_SECONDS = 5
Message = dict[str, Any]


class TooSlow(InputError):
    """A template loops for longer than any real one."""


@contextmanager
def _time_limit() -> Iterator[None]:
    deadline, previous = time.process_time() + MOST_SECONDS, sys.gettrace()

    def trace(frame: Any, *_: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.process_time() > deadline:
            raise TooSlow(f"The chat template runs for over {MOST_SECONDS} seconds. Give another with --chat-template.")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@dataclass(frozen=True)
class Renderer:
    templates: Mapping[str, str]  # by name
    variables: Mapping[str, Any]  # such as the special tokens

    def with_date(self, jinja: str) -> "Renderer":
        """Return a renderer in which `strftime_now(pattern)` gives what `jinja` renders to."""
        macro = f"{{% macro strftime_now(pattern) %}}{jinja}{{% endmacro %}}\n"
        return Renderer({name: macro + text for name, text in self.templates.items()}, self.variables)

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), prompts: bool = True) -> str:
        """Return the text for a conversation, or raise ValueError with the reason why the template refuses it.

        Each content is passed as a string, or else as a list of parts, which multimodal templates expect.
        """
        question = next(each["content"] for each in messages if each["role"] == "user").strip()
        failure = ValueError("it leaves out the user's message")
        try:
            if question in (text := self._render(messages, tools, prompts)):
                return text
        except ValueError as error:
            failure = error
        with suppress(ValueError):
            parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
            if question in (text := self._render(parts, tools, prompts)) and "'type': 'text'" not in text:
                return text
        raise failure

    def _render(self, messages: Sequence[Message], tools: Sequence[Any], prompts: bool) -> str:
        template = self.templates.get("tool_use" if tools else "default") or self.templates.get("default")
        options = {"tools": list(tools) or None, "chat_template": template, "add_generation_prompt": prompts}
        try:
            with _time_limit():
                return str(render_jinja_template([list(messages)], **options, **self.variables)[0][0])
        except TooSlow:
            raise
        except Exception as error:
            raise ValueError(first_line(error)) from error


def why_unusable(templates: Mapping[str, str], named: Mapping[str, str]) -> str | None:
    """Return why the default template can't render one user message, or None if it can."""
    try:
        text = Renderer(templates, named).render(turns.MESSAGES[:1])
    except ValueError as error:
        return str(error)
    return None if turns.QUESTION.lower() in text.lower() else "it leaves out the user's message"


def closing_tokens(templates: Mapping[str, str], named: Mapping[str, str], added: Sequence[str]) -> list[str]:
    """Return the tokens of `added` that the template puts after an assistant's answer, in their order."""
    texts = ["", ""]
    for i, (messages, prompts) in enumerate(turns.SAMPLES):
        with suppress(ValueError):
            texts[i] = Renderer(templates, named).render(messages, prompts=prompts)
    return turns.closing_tokens(texts, added)
