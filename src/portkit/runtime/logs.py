"""Finds the cause of a failure in the log of one of llama.cpp's programs."""

import re


def load_failure(log: str) -> str:
    """Return the line of a log that best says what went wrong."""
    lines = [re.sub(r"^[\d.]+ [EWID] ", "", line).strip() for line in log.splitlines()]
    for marker in ("error loading model", "GGML_ASSERT", "failed to", "error", "invalid"):
        if line := next((line for line in lines if marker in line), None):
            return line[:300]
    return lines[-1][:300] if lines else "it printed nothing"


def shorten_template_error(error: str) -> str:
    """Return a template error as one short line, without the rules and caret that the engine draws."""
    return " ".join(re.sub(r"^\s*(-{4,}|\^)\s*$", "", error, flags=re.MULTILINE).split())[:300]
