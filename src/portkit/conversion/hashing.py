"""Hashes a source's files in the background, while the worker imports and writes."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

from portkit.conversion.manifest import Origin
from portkit.errors import ConversionError
from portkit.machine import cache_dir, cores
from portkit.source import Source
from portkit.workspace import write_atomically

REMEMBERED_FROM = 2**26  # bytes
SETTLED_NS = 3 * 10**9  # a file changed more recently could change again within its clock's resolution


def _identity(path: Path) -> tuple[int, ...]:
    """As git does, take a file to be unchanged while all of these are."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _yield_to_others() -> None:
    """Importing and hashing the output can't be spread over cores, so they go first."""
    if sys.platform == "linux":  # where a thread has a priority of its own
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 5)


class Hashes:
    def __init__(
        self, source: Source, files: Mapping[str, Path], pool: ThreadPoolExecutor, stop: threading.Event
    ) -> None:
        self.source, self.files, self.stop = source, dict(sorted(files.items())), stop
        self.before = {name: _identity(path) for name, path in self.files.items()}
        self.pending = {name: pool.submit(self._hash, path, self.before[name]) for name, path in self.files.items()}

    def _hash(self, path: Path, identity: tuple[int, ...]) -> str:
        memo = cache_dir("hashes") / sha256(repr((path.resolve(), identity)).encode()).hexdigest()
        if memo.exists():
            return memo.read_text()
        settled = time.time_ns() - identity[4] > SETTLED_NS
        digest, buffer = sha256(), memoryview(bytearray(2**20))
        with path.open("rb", buffering=0) as file:
            while not self.stop.is_set() and (count := file.readinto(buffer)):
                digest.update(buffer[:count])
        if settled and identity[2] >= REMEMBERED_FROM and not self.stop.is_set() and _identity(path) == identity:
            with suppress(OSError):
                write_atomically(memo, digest.hexdigest())
        return digest.hexdigest()

    def origin(self) -> Origin:
        hashes = {name: future.result() for name, future in self.pending.items()}
        for name, path in self.files.items():
            if not path.exists() or _identity(path)[:4] != self.before[name][:4]:
                raise ConversionError(f"{name} changed during the conversion. Let its writer finish, and run it again.")
        return Origin(repo=self.source.repo, revision=self.source.revision, files=hashes)


@contextmanager
def hashing(source: Source, files: Mapping[str, Path]) -> Iterator[Hashes]:
    stop = threading.Event()
    with ThreadPoolExecutor(min(cores(), 4), initializer=_yield_to_others) as pool:
        try:
            yield Hashes(source, files, pool, stop)
        finally:
            stop.set()
