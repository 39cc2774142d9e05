"""Defines the file objects that llama.cpp's converter writes to. They hash, check and store its bytes in parallel."""

import errno
import hashlib
import io
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import Queue
from typing import IO, Any

import torch

from portkit.errors import ConversionError
from portkit.gguf_file.header import GgufTensor
from portkit.gguf_file.scan import Scan, not_finite
from portkit.system.files import write_chunks
from portkit.system.machine import lower_thread_priority
from portkit.wrappers.tee import Reader, Tee

PIECE = 2**20


class Receiver(io.BufferedIOBase):
    """A sequential, write-only file object that passes its bytes to `receive` and stores nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._position = folder, 0
        self._spill: IO[bytes] | None = None

    def receive(self, view: memoryview) -> None:
        raise NotImplementedError

    def write(self, data: Any) -> int:
        if self._spill:
            raise io.UnsupportedOperation("the output has no descriptor of its own")
        view = memoryview(data).cast("B")
        self.receive(view)
        self._position += len(view)
        return len(view)

    def tell(self) -> int:
        return 0 if self._spill else self._position

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        """Return a temporary file's descriptor for numpy's `tofile`. The `seek` that follows passes its bytes on."""
        self._spill = self._spill or tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        return self._spill.fileno()

    def seek(self, end: int, whence: int = os.SEEK_SET) -> int:
        spill, self._spill = self._spill, None
        if not spill or whence != os.SEEK_SET:
            raise io.UnsupportedOperation("the output is written from start to end")
        with spill:
            if spill.seek(0, os.SEEK_END) < end:  # numpy doesn't notice when its last bytes don't fit
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            spill.seek(0)
            shutil.copyfileobj(spill, self, PIECE)
        return self._position


class _Queued(Receiver):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.queue = Queue[bytes | None](4)

    def receive(self, view: memoryview) -> None:
        self.queue.put(bytes(view))


def chunks_of(write: Callable[[Any], None], folder: Path) -> Iterator[bytes]:
    """Yield what a function writes to the file object that it is given. It runs in a thread, a little ahead."""
    file, outcome = _Queued(folder), Future[None]()

    def run() -> None:
        try:
            with torch.inference_mode():  # as the converter's own thread is
                write(file)
            outcome.set_result(None)
        except BaseException as error:
            outcome.set_exception(error)
        file.queue.put(None)

    threading.Thread(target=run, daemon=True).start()
    yield from iter(file.queue.get, None)
    outcome.result()


class Sink(Receiver):
    """One shard's output. Threads store it, check it for NaN and Inf, and hash it if it is `final` (not temporary).

    Upstream writes every shard's header before any tensor, and there may be thousands. So the header is buffered,
    and the threads live only while this shard's tensors are being written.
    """

    def __init__(self, path: Path, tee: Tee, final: bool) -> None:
        super().__init__(path.parent)
        self.tensors = range(sys.maxsize, sys.maxsize)  # their byte range, once that is known
        self._functions = (partial(_store, path, final), _find_non_finite, _sha256 if final else lambda _: "")
        self._tee, self._readers = tee, tuple[Reader[Any], ...]()
        self._held, self._ended = bytearray(), False

    def receive(self, view: memoryview) -> None:
        if (end := self._position + len(view)) <= self.tensors.start:
            self._held += view
            return
        if end > self.tensors.stop:
            raise ConversionError("The output is longer than its header says. Report this with --verbose.")
        self._start()
        self._raise_failure()
        self._tee.put(self._readers, self._position, view)
        if end == self.tensors.stop:
            self._end()

    def _start(self) -> None:
        if not self._readers:
            self._readers, held, self._held = (
                tuple(Reader[Any](each) for each in self._functions),
                self._held,
                bytearray(),
            )
            self._tee.put(self._readers, 0, memoryview(held))

    def _end(self) -> None:
        if not self._ended:
            self._ended = True
            self._start()
            self._tee.hand_over()
            for reader in self._readers:
                reader.end()
        self._raise_failure()

    def close(self) -> None:
        super().close()
        self._end()

    def scan(self) -> Scan:
        self.close()
        _, faulty, sha256 = (reader.future.result() for reader in self._readers)
        return Scan(self._position, sha256, faulty)

    def _raise_failure(self) -> None:
        for reader in self._readers:
            if reader.future.done():
                reader.future.result()


def place_tensors(writer: Any, sinks: list[Sink]) -> None:
    """Tell each sink the byte range of its tensors. Call this after upstream's writer has written the headers."""

    def padded(count: int) -> int:
        return count + -count % int(writer.data_alignment)

    for sink, shard in zip(sinks, writer.tensors, strict=True):
        start = padded(sink.tell())
        sink.tensors = range(start, start + sum(padded(info.nbytes) for info in shard.values()))


def _store(path: Path, final: bool, chunks: Iterator[memoryview]) -> None:
    with path.open("wb", buffering=0) as file:
        write_chunks(file.fileno(), chunks, final)


def _find_non_finite(chunks: Iterator[memoryview]) -> tuple[GgufTensor, ...]:
    lower_thread_priority()
    return not_finite(chunks)


def _sha256(chunks: Iterator[memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
