"""Defines the errors that users see. Each message states the cause and how to fix it."""

import errno
import os
from collections.abc import Iterable
from typing import Any


class PortkitError(Exception):
    """A failure with a message fit to print. `detail` holds the log or traceback that `--verbose` adds."""

    exit_code = 1

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the error so that loading it skips `__init__`, whose arguments a subclass may have changed."""
        return _restore, (type(self), self.args), vars(self)


def _restore(kind: type[PortkitError], args: tuple[Any, ...]) -> PortkitError:
    error = kind.__new__(kind)
    error.args = args
    return error


class ConversionError(PortkitError):
    """A conversion, a check or a tool failed."""


class OutOfResources(ConversionError):
    """The machine ran short of memory or disk. That says nothing about the model, so no check may report it."""


class DiskFull(OutOfResources):
    """A write failed because the disk, a quota or the limit on a file's size was reached."""

    def __init__(self, what: str, detail: str = "") -> None:
        advice = "Free some where the output goes and in TMPDIR, or point those at another disk, and run it again."
        super().__init__(f"{what} ran out of disk space. {advice}", detail)


class Killed(OutOfResources):
    """The operating system killed one of portkit's processes."""

    def __init__(self, what: str, detail: str = "") -> None:
        advice = "Free some, or use a machine with more, and run it again."
        super().__init__(f"{what} was killed, probably for lack of memory. {advice}", detail)


class InputError(PortkitError):
    """The command or its input is wrong."""

    exit_code = 2


def mentions_full_disk(text: str) -> bool:
    """Return whether a log or an error quotes the operating system's message for a write that didn't fit."""
    return any(os.strerror(code) in text for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))


def raise_if_disk_full(error: BaseException, what: str) -> None:
    """Raise DiskFull if that is what caused `error`, however libraries have wrapped it."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, DiskFull):
            raise cause
        # safetensors raises its own type, and numpy's tofile states only the counts.
        if mentions_full_disk(str(cause)) or (isinstance(cause, OSError) and " requested and " in str(cause)):
            raise DiskFull(what) from error
        cause = cause.__cause__


def list_some(items: Iterable[str], most: int = 3, between: str = ", ") -> str:
    """Join the first few items for a message, and say how many more there are."""
    names = list(items)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:400] or type(error).__name__


def format_size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} bytes"
