"""Encodes a tensor's pieces on all cores and writes them in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from io import BufferedIOBase
from typing import IO, Any, TypeVar

from portkit.system.machine import cores, lower_thread_priority, reuse_freed_memory

MOST_THREADS = 16
T = TypeVar("T")


@cache
def _pool() -> ThreadPoolExecutor:
    reuse_freed_memory()
    return ThreadPoolExecutor(min(cores(), MOST_THREADS), initializer=lower_thread_priority)


class OrderedWriter:
    """Runs functions on all cores, and writes their results in the order of submission."""

    def __init__(self, file: IO[bytes] | BufferedIOBase) -> None:
        self._file, self._pending = file, deque[Future[Any]]()

    def put(self, make: Callable[[], Any]) -> None:
        self._pending.append(_pool().submit(make))
        if len(self._pending) > 2 * min(cores(), MOST_THREADS):
            self._file.write(self._pending.popleft().result())

    def __enter__(self) -> "OrderedWriter":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        while self._pending and not failure:
            self._file.write(self._pending.popleft().result())


def in_order(functions: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Call the functions on all cores, a few ahead, and yield their results in order."""
    pending = deque[Future[T]]()
    for function in functions:
        pending.append(_pool().submit(function))
        if len(pending) > 2 * min(cores(), MOST_THREADS):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def write(pieces: Iterable[Callable[[], Any]], encode: Callable[[Any], Any], file: IO[bytes]) -> None:
    for data in in_order(partial(lambda load: encode(load()), load) for load in pieces):
        file.write(data)
