"""Renders conversations whose texts are markers, and rewrites the result in Go's template syntax. For workers only."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby, pairwise
from typing import Any

from portkit.inference import go_syntax as go
from portkit.reference.chat_templates import Message, Renderer

MANY = 3  # tools or calls. With two, a list that is numbered would look like one that isn't.
BLANK = "\t\t"  # around each text, to see whether the template trims it
MARKER_PART = re.compile(r"Zq\d|\dqZ", re.IGNORECASE)
DATE = "Zq0~{}~0qZ"  # around strftime's pattern
ROLES = {"u": "user", "a": "assistant", "c": "calls", "t": "tool"}


@dataclass(frozen=True)
class Piece:
    """A stretch of Go template, which prints a fixed text or a value."""

    go: str
    turn: int | None = None  # the turn that the value belongs to
    item: tuple[str, int] | None = None  # for a value of a tool or a call: Go's name for their list, and its index


class Sample:
    """A conversation in which each value is a marker.

    `turns` has a letter of ROLES for each turn. An `a` before a `c` is the text of the message that has the calls.
    """

    def __init__(self, turns: str, has_system: bool, has_tools: bool, calls: int) -> None:
        self.turns, self.numbers, self.pieces = turns, count(), dict[str, Piece]()
        self.system = self._text("$.System", None) if has_system else None
        self.tools = [self._tool(number) for number in range(MANY * has_tools)]
        for style in go.JSON_STYLES if has_tools else ():
            self._as_json(self.tools, style, Piece(go.COLLECT_TOOLS + go.call(style, '(print "[" $all "]")')))
        self.messages = list[Message]()
        for turn, letter in enumerate(turns):
            if letter != "c" or turns[turn - 1] != "a":
                content = "" if letter == "c" else self._text("$m.Content", turn)
                self.messages.append({"role": "assistant" if letter == "c" else ROLES[letter], "content": content})
            if letter == "c":
                self.messages[-1]["tool_calls"] = [self._call(turn, number) for number in range(calls)]
            elif letter == "t":
                fields = {"name": "$m.ToolName", "tool_call_id": "$m.ToolCallID"}
                self.messages[-1] |= {key: self._value(name, Piece("", turn)) for key, name in fields.items()}

    def _marker(self) -> str:
        return f"Zq{next(self.numbers):05}qZ"  # Mistral wants nine letters and digits as a call's id

    def _value(self, name: str, place: Piece) -> str:
        self.pieces[marker := self._marker()] = replace(place, go=f"{{{{ {name} }}}}")
        return marker

    def _text(self, name: str, turn: int | None) -> str:
        text = BLANK + (marker := self._marker()) + BLANK
        for trim, rest in {"trim": marker, "trim start": text.lstrip(), "trim end": text.rstrip()}.items():
            self.pieces[rest] = Piece(go.call(trim, name), turn)
        self.pieces[text] = Piece(f"{{{{ {name} }}}}", turn)
        self.pieces[json.dumps(text)] = Piece(go.call("compact json", f"(json {name})"), turn)
        return text

    def _as_json(self, value: Any, style: str, piece: Piece) -> None:
        options: dict[str, Any] = go.JSON_STYLES[style]
        self.pieces.setdefault(json.dumps(value, **options), piece)

    def _object(self, value: dict[str, Any], expression: str, place: Piece) -> dict[str, Any]:
        for style in go.JSON_STYLES:
            self._as_json(value, style, replace(place, go=go.call(style, expression)))
        return value

    def _tool(self, number: int) -> dict[str, Any]:
        place, key = Piece("", item=("$.Tools", number)), self._marker()
        schema = {"type": "object", "properties": {key: {"type": "string", "description": "A."}}, "required": [key]}
        function = {
            "name": self._value(".Function.Name", place),
            "description": self._value(".Function.Description", place),
            "parameters": self._object(schema, go.parameters_json(".Function.Parameters"), place),
        }
        tool = {"type": "function", "function": self._object(function, go.FUNCTION_JSON, place)}
        return self._object(tool, go.TOOL_JSON, place)

    def _call(self, turn: int, number: int) -> dict[str, Any]:
        place = Piece("", turn, ("$m.ToolCalls", number))
        arguments = self._object({self._marker(): "a", self._marker(): 1}, "(json .Function.Arguments)", place)
        function = {"name": self._value(".Function.Name", place), "arguments": arguments}
        return {"id": self._value(".ID", place), "type": "function", "function": function}

    def render(self, renderer: Renderer) -> str:
        """Return the template's text for the conversation, or raise ValueError if it refuses it."""
        renderer = renderer.with_date(DATE.format("{{ pattern }}"))
        text, linked, call_id = self._render(renderer, self.messages), list[Message](), ""
        expected = text
        for message in self.messages:  # a result's id is a marker of its own, and a template may look for its call's
            call_id = message["tool_calls"][0]["id"] if "tool_calls" in message else call_id
            expected = expected.replace(message["tool_call_id"], call_id) if "tool_call_id" in message else expected
            linked.append(message | {"tool_call_id": call_id} if "tool_call_id" in message else message)
        if call_id and self._render(renderer, linked) != expected:
            raise ValueError("it looks up a result's call by its id")
        return text

    def _render(self, renderer: Renderer, messages: list[Message]) -> str:
        if not self.system:
            return renderer.render(messages, self.tools)
        try:
            return renderer.render([{"role": "system", "content": self.system}, *messages], self.tools)
        except ValueError:  # it has no system role. llama.cpp then puts that text before the first message too.
            first, *rest = messages
            return renderer.render([first | {"content": f"{self.system}\n\n{first['content']}"}, *rest], self.tools)

    def parts(self, text: str) -> list[str]:
        """Return Go template for each turn of a rendered text, with all that precedes it, and then for the end.

        Raise ValueError if the text isn't made of the conversation's values in their order.
        """
        self.pieces |= {match[0]: Piece(go.date(match[1])) for match in re.finditer(DATE.format("(.*?)"), text)}
        parts = re.split(f"({'|'.join(map(re.escape, sorted(self.pieces, key=len, reverse=True)))})", text)
        if any(map(MARKER_PART.search, parts[::2])):
            raise ValueError("it rewrites a value in a way that Ollama's templates can't")
        pieces = list(_with_loops([self.pieces[p] if i % 2 else Piece(go.literal(p)) for i, p in enumerate(parts)]))
        turns = [piece.turn for piece in pieces if piece.turn is not None]
        if [turn for turn, _ in groupby(turns)] != list(range(len(self.turns))):
            raise ValueError("it drops, repeats or reorders turns")
        ends = {piece.turn: i + 1 for i, piece in enumerate(pieces) if piece.turn is not None}
        bounds = [0, *ends.values(), len(pieces)]
        return [_joined(pieces[start:stop]) for start, stop in pairwise(bounds)]


def _joined(pieces: Sequence[Piece]) -> str:
    return "".join(piece.go for piece in pieces)


def _with_loops(pieces: list[Piece]) -> Iterator[Piece]:
    """Yield the pieces, with a Go loop in place of each list of tools or calls."""
    lists: list[list[slice]] = []  # for each list, the pieces of each item
    listed = (i for i, piece in enumerate(pieces) if piece.item)
    for (_, item), run in groupby(listed, lambda i: (pieces[i].turn, pieces[i].item or ("", 0))):
        indexes = list(run)
        lists += [[]] * (not lists or not item[1])
        lists[-1].append(slice(indexes[0], indexes[-1] + 1))
    done = 0
    for items in lists:
        first, bodies = pieces[items[0].start], {_joined(pieces[each]) for each in items}
        separators = {_joined(pieces[one.stop : other.start]) for one, other in pairwise(items)}
        if len(bodies) > 1 or len(separators) > 1 or not first.item or len(items) not in (1, MANY):
            raise ValueError("it doesn't write each tool or call in the same way")
        yield from pieces[done : items[0].start]
        separator = "".join(f"{{{{ if $n }}}}{text}{{{{ end }}}}" for text in separators)
        yield Piece(f"{{{{ range $n, $_ := {first.item[0]} }}}}{separator}{bodies.pop()}{{{{ end }}}}", first.turn)
        done = items[-1].stop
    yield from pieces[done:]
