"""Normalizes the CLI's text encoding and standard streams, however it was started."""

import os
import sys


def use_utf8() -> None:
    """Restart Python in UTF-8 mode if the locale is ASCII, in which it can't encode non-ASCII file names."""
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def settle_streams() -> None:
    """Open closed standard streams on the null device, and make stdout and stderr accept any character.

    Otherwise the next file to be opened would get a closed stream's descriptor, and with it whatever is printed.
    """
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
    encoding = "utf-8" if sys.platform == "win32" else None  # a pipe there gets a code page, which lacks most letters
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
