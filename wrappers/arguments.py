"""Has upstream's own parser read the words after `--`, since it takes abbreviations and other spellings."""

import contextlib
import io
import runpy
import sys

from portkit.errors import InputError
from portkit.upstream.flags import UpstreamFlags
from portkit.wrappers import vendor


def parse(words: tuple[str, ...], adapter: bool) -> UpstreamFlags:
    script = vendor.script(adapter)
    parse_args, said = runpy.run_path(str(script))["parse_args"], io.StringIO()
    sys.argv = [script.name, "FOLDER"]
    defaults = vars(parse_args())
    sys.argv += words
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(said):
            given = vars(parse_args())
    except SystemExit as stop:
        if not stop.code:
            raise InputError(f"These are the flags that can follow `--`.\n{said.getvalue().strip()}") from None
        reason = said.getvalue().partition("error: ")[2].strip()
        raise InputError(f"llama.cpp's converter rejects the words after `--`: {reason}.") from None
    return UpstreamFlags(frozenset(name for name, value in given.items() if value != defaults[name]))
