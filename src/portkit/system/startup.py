"""Makes the command's surroundings ordinary, however it was started."""

import os
import sys


def use_utf8() -> None:
    """In an ASCII locale Python can't spell a name with an accent, so it is started again in its UTF-8 mode."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def settle_streams() -> None:
    """A closed one is opened on nothing, or else the next file would get its number, and what is printed."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    encoding = "utf-8" if sys.platform == "win32" else None  # a pipe there gets a code page, which lacks most letters
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
