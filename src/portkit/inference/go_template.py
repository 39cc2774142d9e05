"""Derives Ollama's Go template from a Jinja chat template, by rendering sample conversations. For workers only.

What a chat template writes for a turn may depend only on a `Situation`. The samples give the text for each situation,
and a template that gives two texts for the same one has no Go form.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from portkit.inference import go_syntax as go
from portkit.inference.markers import MANY, ROLES, Sample
from portkit.inference.prompt_format import PromptFormat
from portkit.reference.chat_templates import Renderer

CHATS, GREETING = ("u", "uau", "uauauau"), "auau"
TOOL_USES, TEXT_WITH_CALLS = ("uct", "ucttct", "ucttctauctau", "uauct"), ("uact", "uactactauau")
CONDITIONS = {"is_late": "ge $i $lastUser", "is_last": "eq $i $last", "has_tools": "$.Tools", "has_system": "$.System"}


class Situation(NamedTuple):
    role: str  # a value of ROLES, or "end"
    previous: str  # the role before it, or "start"
    is_late: bool  # whether no later turn is the user's
    is_last: bool
    has_tools: bool
    has_system: bool


Table = dict[Situation, str]


def derive(templates: Mapping[str, str], named: Mapping[str, str], added_bos: str) -> PromptFormat:
    """Return the template's forms for Ollama and for a card. `added_bos` is what the runtime puts before any prompt."""
    learner = _Learner(Renderer(templates, named), added_bos)
    example, tag, without_tools = _example(learner.renderer), None, None
    try:
        table = learner.learn({}, CHATS, tools=(False,))
    except ValueError as error:
        return PromptFormat(example, without_template=str(error))
    if any("tools" in text for text in templates.values()):
        try:
            table, tag = learner.learn_tools(table)
        except ValueError as error:
            without_tools = str(error)
    with suppress(ValueError):
        table = learner.learn(table, (GREETING,), tools=(False, True) if tag is not None else (False,))
    return PromptFormat(example, _go_template(table, tag), None, without_tools, _edits_messages(learner.renderer))


def _edits_messages(renderer: Renderer) -> bool:
    """Return whether a template reacts to what messages say, which markers can't show."""
    texts = ("One.\n\nTwo.\r\nThree. /no_think", "<think>\nFour.\n</think>\n\nFive.", "Six. /think")
    with suppress(ValueError):
        rendered = renderer.render([{"role": ROLES[r], "content": text} for r, text in zip("uau", texts, strict=True)])
        return not all(text in rendered for text in texts)
    return False


def _example(renderer: Renderer) -> str | None:
    renderer = renderer.with_date("{date}")
    messages = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]
    for start in range(len(messages)):
        with suppress(ValueError):
            return renderer.render(messages[start:])
    return None


class _Learner:
    def __init__(self, renderer: Renderer, added_bos: str) -> None:
        self.renderer, self.added_bos, self.calls = renderer, added_bos, MANY

    def learn(self, known: Table, conversations: tuple[str, ...], tools: tuple[bool, ...]) -> Table:
        """Return the table with what these conversations show, or raise ValueError if they contradict it."""
        table = dict(known)
        for turns, has_system, has_tools in product(conversations, (False, True), tools):
            sample = Sample(turns, has_system, has_tools, self.calls)
            try:
                rendered = sample.render(self.renderer)
            except ValueError as error:
                raise ValueError(f"it refuses a sample conversation ({error})") from error
            parts = sample.parts(rendered.removeprefix(self.added_bos))
            roles = ["start", *map(ROLES.__getitem__, turns), "end"]
            for i, text in enumerate(parts):
                later = turns[i + 1 :]
                situation = Situation(roles[i + 1], roles[i], "u" not in later, not later, has_tools, has_system)
                if table.setdefault(situation, text) != text:
                    raise ValueError("what it writes for a turn depends on the turn's number")
        return table

    def learn_tools(self, table: Table) -> tuple[Table, str]:
        """Return the table with tools and their calls, and the text with which the model begins a call."""
        table = self.learn(table, CHATS, tools=(True,))
        if not any("$.Tools" in text for text in table.values()):
            raise ValueError("it doesn't list them")
        try:
            table = self.learn(table, TOOL_USES, tools=(True,))
        except ValueError:  # some templates allow only one call in a turn
            self.calls = 1
            table = self.learn(table, TOOL_USES, tools=(True,))
        with suppress(ValueError):  # and some drop the text of a message that has calls
            table = self.learn(table, TEXT_WITH_CALLS, tools=(True,))
        # A turn before the last has no empty block of reasoning, which the model would fill.
        opening, calls = (table[Situation(role, "user", False, False, True, False)] for role in ("assistant", "calls"))
        shared = os.path.commonprefix([opening.rpartition("{{")[0], calls])  # noqa: RUF071
        return table, calls.removeprefix(re.sub(r"<[^<>]*$", "", shared)).partition("{")[0]


def _choose(table: Table, fields: tuple[str, ...] = ("previous", *CONDITIONS)) -> str:
    """Return Go that prints the right one of a role's texts. A situation that no sample had gets a similar one's."""
    if len(texts := set(table.values())) < 2:
        return "".join(texts)
    field, groups = fields[0], dict[object, Table]()
    for situation, text in table.items():
        groups.setdefault(getattr(situation, field), {})[situation] = text
    if len({(*(getattr(key, name) for name in fields[1:]), text) for key, text in table.items()}) == len(
        {tuple(getattr(key, name) for name in fields[1:]) for key in table}
    ):  # this field makes no difference
        return _choose(table, fields[1:])
    branches = {value: _choose(group, fields[1:]) for value, group in groups.items()}
    usual = branches[False if field in CONDITIONS else next(value for value in branches if value != "start")]
    cases = [
        f"{CONDITIONS.get(field) or f'eq $previous `{value}`'} }}}}{text}"
        for value, text in branches.items()
        if text != usual
    ]
    return "{{ if " + "{{ else if ".join(cases) + f"{{{{ else }}}}{usual}{{{{ end }}}}" if cases else usual


def _go_template(table: Table, call_tag: str | None) -> str:
    def turn(role: str) -> str:
        text = _choose({key: text for key, text in table.items() if key.role == role})
        return f"{text}{{{{ $previous = `{role}` }}}}"

    greets = any(key[:2] == ("assistant", "start") for key in table)
    has_text = any(key[:2] == ("calls", "assistant") for key in table)
    assistant, tool = turn("assistant"), ""
    if call_tag is not None:
        condition = "or $m.Content (not $m.ToolCalls)" if has_text else "not $m.ToolCalls"
        assistant = f"{{{{ if {condition} }}}}{assistant}{{{{ end }}}}"
        assistant += f"\n{{{{- if $m.ToolCalls }}}}{turn('calls')}{{{{ end }}}}"
        tool = f"\n{{{{- else if eq $m.Role `tool` }}}}{turn('tool')}"
    lines = [
        "{{ $previous := `start` }}{{ $last := 0 }}{{ $lastUser := 0 }}",
        "{{- range $i, $m := .Messages }}{{ $last = $i }}",
        "{{- if eq $m.Role `user` }}{{ $lastUser = $i }}{{ end }}{{ end }}",
        # Ollama finds calls in the model's answer by the first text in this block, which never runs.
        *[f"{{{{- if false }}}}{{{{ if .ToolCalls }}}}{call_tag}{{{{ end }}}}{{{{ end }}}}"] * bool(call_tag),
        "{{- range $i, $m := .Messages }}{{ if eq $m.Role `system` }}",
        # Ollama drops the oldest messages when the context is full, so the first may be anyone's.
        f"{{{{- else if and (eq $previous `start`) (not (eq $m.Role `user`{' `assistant`' * greets})) }}}}",
        f"{{{{- else if eq $m.Role `assistant` }}}}{assistant}{tool}",
        f"{{{{- else }}}}{turn('user')}",
        "{{- end }}{{ end }}",
        # After an assistant's message, the model is to continue it.
        f"{{{{- if eq $previous `user` `tool` }}}}{turn('end')}{{{{ end }}}}",
    ]
    return go.with_definitions("\n".join(lines))
