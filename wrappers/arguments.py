"""Parses the arguments after `--` with the converter's own parser, which accepts abbreviations and other spellings."""

import contextlib
import io
import runpy
import sys

from portkit.errors import InputError
from portkit.upstream.flags import UpstreamFlags
from portkit.wrappers import vendor


def parse(words: tuple[str, ...], adapter: bool) -> UpstreamFlags:
    script = vendor.script(adapter)
    parse_args, output = runpy.run_path(str(script))["parse_args"], io.StringIO()
    sys.argv = [script.name, "FOLDER"]
    defaults = vars(parse_args())
    sys.argv += words
    try:
        with contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
            parsed = vars(parse_args())
    except SystemExit as stop:
        if not stop.code:
            raise InputError(f"These are the flags that can follow `--`.\n{output.getvalue().strip()}") from None
        reason = output.getvalue().partition("error: ")[2].strip()
        raise InputError(f"llama.cpp's converter rejects the words after `--`: {reason}.") from None
    return UpstreamFlags(frozenset(name for name, value in parsed.items() if value != defaults[name]))
