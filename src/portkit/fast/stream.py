"""Encodes a tensor's pieces on all cores and writes them in order."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import IO, Any

from portkit.system.machine import cores, yield_to_others

MOST_THREADS = 16


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(cores(), MOST_THREADS), initializer=yield_to_others)


def write(pieces: Iterable[Callable[[], Any]], encode: Callable[[Any], Any], file: IO[bytes]) -> None:
    ahead, pending = 2 * min(cores(), MOST_THREADS), deque[Future[Any]]()
    for load in pieces:
        pending.append(_pool().submit(lambda load: encode(load()), load))
        if len(pending) > ahead:
            file.write(pending.popleft().result())
    for result in pending:
        file.write(result.result())
