"""Pieces of a Go template, in the dialect that Ollama runs. It has no functions for trimming, dates or JSON layout."""

import json
import re

INDENTS = (2, 4)
JSON_STYLES: dict[str, dict[str, object]] = {
    "json": {},
    "compact json": {"separators": (",", ":")},
    **{f"json indented by {width}": {"indent": width} for width in INDENTS},
}
MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
DATE_PARTS = {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}  # in Ollama's currentDate, which is YYYY-MM-DD
TRIM_START = """{{ else if eq (index . 0) 9 10 13 32 }}{{ template "NAME" (slice . 1) }}"""
LAST = "(len (slice . 1))"
TRIM_END = "{{ else if eq (index . " + LAST + ') 9 10 13 32 }}{{ template "NAME" (slice . 0 ' + LAST + ") }}"
TRIMS = {"trim": TRIM_START + TRIM_END, "trim start": TRIM_START, "trim end": TRIM_END}
# Copies compact JSON byte by byte. It adds SPACING outside strings, and undoes Go's escaping of <, > and &.
REWRITE_JSON = """
    {{ $s := . }}{{ $from := 0 }}{{ $before := 0 }}{{ $quoted := false }}{{ $escaped := false }}{{ $line := "\\n" }}
    {{ range $i := len $s }}{{ $c := index $s $i }}
    {{ if not $quoted }}{{ slice $s $from $i }}{{ $from = $i }}SPACING{{ end }}
    {{ if $escaped }}{{ $escaped = false }}{{ else if eq $c 34 }}{{ $quoted = not $quoted }}
    {{ else if eq $c 92 }}{{ $escaped = true }}{{ $code := printf "%.6s" (slice $s $i) }}
    {{ $plain := or (and (eq $code `\\u003c`) "<") (and (eq $code `\\u003e`) ">") (and (eq $code `\\u0026`) "&") }}
    {{ if $plain }}{{ slice $s $from $i }}{{ $plain }}{{ $from = len (print (slice $s 0 $i) $code) }}{{ end }}
    {{ end }}{{ $before = $c }}{{ end }}{{ slice $s $from }}
"""
INDENTING = """
    {{ $opened := eq $before 91 123 }}{{ $closes := eq $c 93 125 }}
    {{ if and $opened (not $closes) }}{{ $line = print $line "PAD" }}{{ $line }}
    {{ else if and $closes (not $opened) }}{{ $line = slice $line 0 (len (slice $line (len "PAD"))) }}{{ $line }}
    {{ else if eq $before 44 }}{{ $line }}{{ else if eq $before 58 }} {{ end }}
"""


def literal(text: str) -> str:
    """Return text as a template prints it. It also survives a Modelfile, which has no escapes."""
    return re.sub(r'\{\{+|\{(?![\n !#-~]|"(?!"))|""+|[^\n -~]+', _escape, text)


def _escape(match: re.Match[str]) -> str:
    if not match[0].isascii() and match[0].isprintable():
        return match[0]
    return '{{ "' + "".join(f"\\x{byte:02x}" for byte in match[0].encode(errors="replace")) + '" }}'


def date(pattern: str) -> str:
    """Return actions that print today's date as strftime does, or raise ValueError."""

    def convert(part: str) -> str:
        if part in DATE_PARTS:
            return f"{{{{ slice currentDate {DATE_PARTS[part]} }}}}"
        if part not in ("%b", "%B"):
            raise ValueError(f"it prints the time with {part}, and Ollama has only the date")
        names = (month[:3] if part == "%b" else month for month in MONTHS)
        cases = [f'eq $month "{number:02}" }}}}{name}' for number, name in enumerate(names, 1)]
        return "{{ $month := slice currentDate 5 7 }}{{ if " + "{{ else if ".join(cases) + "{{ end }}"

    return "".join(convert(part) if i % 2 else literal(part) for i, part in enumerate(re.split("(%-?.)", pattern)))


def parameters_json(of: str) -> str:
    """Return an expression for a tool's parameters as compact JSON, with the keys in their usual order."""

    def optional(key: str, field: str) -> str:
        return f'(or (and {of}.{field} (print `,"{key}":` (json {of}.{field}))) "")'

    properties = f'(or (and {of}.Properties (json {of}.Properties)) "{{}}")'
    rest = f"{optional('required', 'Required')} {optional('$defs', 'Defs')}"
    return f'(print `{{"type":` (json {of}.Type) `,"properties":` {properties} {rest} "}}")'


FUNCTION_JSON = (
    '(print `{"name":` (json .Function.Name) `,"description":` (json .Function.Description) '
    f'`,"parameters":` {parameters_json(".Function.Parameters")} "}}")'
)
TOOL_JSON = f'(print `{{"type":"function","function":` {FUNCTION_JSON} "}}")'
COLLECT_TOOLS = '{{ $all := "" }}{{ range $.Tools }}{{ $all = print $all (and $all ",") ' + TOOL_JSON + " }}{{ end }}"


def call(name: str, value: str) -> str:
    return f"{{{{ template {json.dumps(name)} {value} }}}}"


def with_definitions(body: str) -> str:
    """Return a template with the definitions of the helpers that it calls."""
    helpers = {
        name: "{{ if not . }}" + text.replace("NAME", name) + "{{ else }}{{ . }}{{ end }}"
        for name, text in TRIMS.items()
    }
    helpers["compact json"] = REWRITE_JSON.replace("SPACING", "")
    helpers["json"] = REWRITE_JSON.replace("SPACING", "{{ if eq $before 44 58 }} {{ end }}")
    for width in INDENTS:
        helpers[f"json indented by {width}"] = REWRITE_JSON.replace("SPACING", INDENTING.replace("PAD", " " * width))
    used = {name: text for name, text in helpers.items() if f"template {json.dumps(name)}" in body}
    definitions = (f"{{{{ define {json.dumps(name)} }}}}{text}{{{{ end }}}}" for name, text in used.items())
    return body + re.sub(r"\n *\{\{", "\n{{-", re.sub(r"\n *(?=\n)", "", "".join(definitions)))
