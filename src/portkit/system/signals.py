"""Requests to stop."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # a child's status after a kill, and what a shell makes of it


def _exit(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


def exit_when_asked() -> None:
    """Stop by an exception, so that temporary files are removed on the way out."""
    signal.signal(signal.SIGTERM, _exit)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _exit)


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
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
