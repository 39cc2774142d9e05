"""The errors that users see. Each message names the cause and the cure."""

from collections.abc import Iterable
from typing import Any


class PortkitError(Exception):
    """A failure with a message fit to print. `detail` holds the log or traceback that `--verbose` adds."""

    exit_code = 1

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail

    def __reduce__(self) -> tuple[Any, ...]:
        """Without calling `__init__`, whose arguments a subclass may have changed."""
        return _restore, (type(self), self.args), vars(self)


def _restore(kind: type[PortkitError], args: tuple[Any, ...]) -> PortkitError:
    error = kind.__new__(kind)
    error.args = args
    return error


class ConversionError(PortkitError):
    """A conversion, a check or a tool failed."""


class Killed(ConversionError):
    """The system ended a process of ours, which says nothing about the model or the file."""

    def __init__(self, what: str, detail: str = "") -> None:
        cure = "Free some, or use a machine with more, and run it again."
        super().__init__(f"{what} was killed, probably for lack of memory. {cure}", detail)


class InputError(PortkitError):
    """The command or its input is wrong."""

    exit_code = 2


def some(items: Iterable[str], most: int = 3, between: str = ", ") -> str:
    """The first few items, for a message."""
    names = list(items)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return between.join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:400] or type(error).__name__


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} bytes"
