"""Handles the signals that ask this process to stop, and defines the exit statuses of killed children."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

KILLED = (-9, 128 + 9)  # a child's status after SIGKILL, directly and as a shell reports it
INTERRUPTED = 128 + signal.SIGINT  # the status of a program that Ctrl-C has ended
FILE_TOO_LARGE = -getattr(signal, "SIGXFSZ", 25)  # a child's status after it wrote past `ulimit -f`
REQUESTS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def _exit(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


def exit_when_asked() -> None:
    """Make termination signals raise SystemExit, so that temporary files are removed on the way out."""
    for number in REQUESTS:
        if signal.getsignal(number) != signal.SIG_IGN:  # keep ignoring what nohup ignores
            signal.signal(number, _exit)


@contextmanager
def exit_immediately_on_ctrl_c() -> Iterator[None]:
    """Exit at once on Ctrl-C. Use it for imports, which need no cleanup and may turn Ctrl-C into any error."""
    if (previous := signal.getsignal(signal.SIGINT)) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C and termination signals until the block has ended."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread handles signals
        yield
        return
    received: list[int] = []
    numbers = [each for each in (signal.SIGINT, *REQUESTS) if signal.getsignal(each) is not None]
    previous = {each: signal.signal(each, lambda number, _: received.append(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)
