"""Defines special tokens inside chat templates: transformers passes all of them, llama.cpp only BOS and EOS."""

import json
import re
from collections.abc import Mapping

SPELLED_OUT = re.compile(r'(\{% set \w+ = "([^"\\]|\\.)*" %\}\n)*\{# spelled out for llama\.cpp #\}\n')
# llama.cpp passes these to every template, so both engines are given the same values.
VARIABLES = {"enable_thinking": True, "date_string": "26 Jul 2024", "datetime": "Jul 26 2024"}


def tokens_used(template: str, named: Mapping[str, str]) -> dict[str, str]:
    """Return the special tokens in `named` that the template reads without setting them first."""
    if not any(name in template for name in named):
        return {}
    from jinja2 import Environment, TemplateError, meta, nodes

    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", template)  # a tag of transformers' own
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
        for node in tree.find_all((nodes.Filter, nodes.Test)):  # an unknown filter or test would raise
            node.name = "string"
        free = meta.find_undeclared_variables(tree)
    except (TemplateError, RecursionError):
        return {}
    return {name: text for name, text in sorted(named.items()) if name in free}


def spelled_out(template: str, tokens: Mapping[str, str]) -> str:
    """Return the template with a `set` tag for each of `tokens` in front. Both engines drop the newline after each."""
    lines = [f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n" for name, text in tokens.items()]
    return "".join([*lines, "{# spelled out for llama.cpp #}\n", template]) if lines else template


def as_saved(stored: str) -> str:
    return stored[match.end() :] if (match := SPELLED_OUT.match(stored)) else stored
