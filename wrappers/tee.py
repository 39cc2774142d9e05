"""Passes written bytes, through a few large buffers, to several readers that each run in their own thread."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from portkit.system.files import PAGE
from portkit.system.machine import page_aligned

BUFFER = 2**23  # bytes
BUFFERS = 6  # enough to keep the slowest reader busy while the others stall
T = TypeVar("T")


class Reader(Generic[T]):
    """Runs a function over the chunks of one stream. A chunk is valid until the next is asked for."""

    def __init__(self, read: Callable[[Iterator[memoryview]], T]) -> None:
        self.future: Future[T] = Future()
        self._queue: SimpleQueue[tuple[memoryview, threading.Event] | None] = SimpleQueue()
        threading.Thread(target=self._run, args=(read,), daemon=True).start()

    def give(self, chunk: memoryview) -> threading.Event:
        """Queue a chunk, and return an event that is set once it has been read or the function has ended."""
        self._queue.put((chunk, done := threading.Event()))
        return done

    def end(self) -> None:
        self._queue.put(None)
        wait([self.future])

    def _chunks(self) -> Iterator[memoryview]:
        for chunk, done in iter(self._queue.get, None):
            yield chunk
            done.set()

    def _run(self, read: Callable[[Iterator[memoryview]], T]) -> None:
        chunks = self._chunks()
        try:
            self.future.set_result(read(chunks))
        except BaseException as error:
            self.future.set_exception(error)
        deque(chunks, maxlen=0)  # the writer must never wait for a reader that has stopped


class Tee:
    """A ring of buffers for any number of streams, one at a time. It preserves each byte's offset within a page."""

    def __init__(self, moved: Callable[[int], None] = lambda _: None) -> None:
        self._moved = moved
        self._buffers = deque((page_aligned(BUFFER), list[threading.Event]()) for _ in range(BUFFERS))
        self._readers: Sequence[Reader[Any]] = ()
        self._start = self._end = 0

    def put(self, readers: Sequence[Reader[Any]], position: int, data: memoryview) -> None:
        while data:
            if readers is not self._readers:
                self.hand_over()
                self._next_buffer()
                self._readers, self._start, self._end = readers, position % PAGE, position % PAGE
            count = min(len(data), BUFFER - self._end)
            self._buffers[0][0][self._end : self._end + count] = data[:count]
            self._end, position, data = self._end + count, position + count, data[count:]
            if self._end == BUFFER:
                self.hand_over()

    def hand_over(self) -> None:
        """Send the bytes buffered so far to the readers."""
        (buffer, reading), readers, self._readers = self._buffers[0], self._readers, ()
        if readers:
            reading += [reader.give(buffer[self._start : self._end]) for reader in readers]
            self._moved(self._end - self._start)

    def _next_buffer(self) -> None:
        self._buffers.rotate(-1)
        reading = self._buffers[0][1]
        while reading:
            reading.pop().wait()
