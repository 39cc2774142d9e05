"""Requests to stop."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

KILLED = -signal.SIGKILL  # a child's status after the system has killed it


def _exit(number: int, _: FrameType | None) -> None:
    raise SystemExit(128 + number)


def exit_when_asked() -> None:
    """Stop by an exception, so that temporary files are removed on the way out."""
    signal.signal(signal.SIGTERM, _exit)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _exit)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A request to stop waits until the block has ended."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
