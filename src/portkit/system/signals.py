"""Requests to stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

KILLED = (-9, 128 + 9)  # a child's status after SIGKILL, and what a shell makes of it
FILE_TOO_LARGE = -getattr(signal, "SIGXFSZ", 25)  # a child's status after it wrote past `ulimit -f`
REQUESTS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


def _exit(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


def exit_when_asked() -> None:
    """Stop by an exception, so that temporary files are removed on the way out."""
    for number in REQUESTS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, _exit)


@contextmanager
def ending_at_once() -> Iterator[None]:
    """For imports, which leave nothing to clear up, and may turn a KeyboardInterrupt into any error."""
    if (usual := signal.getsignal(signal.SIGINT)) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A request to stop waits until the block has ended."""
    if threading.current_thread() is not threading.main_thread():  # only that one is interrupted
        yield
        return
    came: list[int] = []
    numbers = [each for each in (signal.SIGINT, *REQUESTS) if signal.getsignal(each) is not None]
    usual = {each: signal.signal(each, lambda number, _: came.append(number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        for number in came:
            signal.raise_signal(number)
