"""Refuses a tokenizer whose regexes backtrack catastrophically, since a running match can't be interrupted."""

import time
from collections.abc import Iterator
from typing import Any

from portkit.checkpoint.tokenizer.probes import PROBES
from portkit.errors import InputError

SECONDS = 0.008  # of thread CPU time per 64 characters. Published regexes take microseconds.
LENGTHS = (*range(8, 26, 2), 32, 64, 600)


def _expressions(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("Regex"), str):
        yield value["Regex"]
    elif isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _expressions(item)


def check_expressions(rules: dict[str, Any]) -> None:
    """Check that every regex is fast. The texts grow gradually, so a slow one is caught before it hangs."""
    for expression in sorted(set(_expressions(rules))):
        if not _is_quick(expression):
            raise InputError(
                f"tokenizer.json has a rule that takes too long on ordinary text: {expression[:80]}. "
                "Rewrite it so that it doesn't backtrack, or download the tokenizer again."
            )


def _is_quick(expression: str) -> bool:
    from tokenizers import Regex, pre_tokenizers

    try:
        splitter = pre_tokenizers.Split(Regex(expression), "isolated")
    except Exception:  # building the tokenizer will say why
        return True

    def is_slow(text: str) -> bool:
        began = time.thread_time()
        splitter.pre_tokenize_str(text)
        return time.thread_time() - began > SECONDS * max(1, len(text) / 64)

    units = {*" \n1aA.é中", *sorted(set(expression))[:60]}
    texts = (text for n in LENGTHS for text in (*(each[:n] for each in PROBES), *(unit * n + "\0" for unit in units)))
    try:
        return not any(is_slow(text) and is_slow(text) and is_slow(text) for text in texts)  # once may be noise
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # the regex engine's limit; the class can't be imported
            raise
        return False
