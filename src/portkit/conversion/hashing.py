"""Hashes a source's files in the background, while the worker imports and writes."""

import hashlib
import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from portkit.checkpoint.source import Source
from portkit.conversion.manifest import Origin
from portkit.errors import ConversionError
from portkit.system.machine import cache_dir, cores, pieces_of, yield_to_others
from portkit.system.workspace import write_atomically

REMEMBERED_FROM = 2**26  # bytes
MOST_REMEMBERED = 2000  # files
SETTLED_NS = 3 * 10**9  # a file changed more recently could change again within its clock's resolution


def _identity(path: Path) -> tuple[int, ...]:
    """As git does, take a file to be unchanged while all of these are."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Input:
    """Files that a conversion reads. Made as soon as they have been read, so that any later change shows."""

    def __init__(self, source: Source, files: Mapping[str, Path]) -> None:
        self.source, self.files = source, dict(sorted(files.items()))
        self.before = {name: _identity(path) for name, path in self.files.items()}

    def require_unchanged(self) -> None:
        for name, path in self.files.items():
            if not path.exists() or _identity(path)[:4] != self.before[name][:4]:
                raise ConversionError(f"{name} changed during the conversion. Let its writer finish, and run it again.")


def _recall(memo: Path) -> str | None:
    with suppress(OSError, ValueError):
        return digest if re.fullmatch(r"[0-9a-f]{64}", digest := memo.read_text()) else None
    return None


def _remember(memo: Path, digest: str) -> None:
    write_atomically(memo, digest)
    for old in sorted(memo.parent.glob("[0-9a-f]*"), key=lambda path: path.stat().st_mtime)[:-MOST_REMEMBERED]:
        old.unlink()


class Hashes:
    def __init__(self, read: Input, pool: ThreadPoolExecutor, stop: threading.Event) -> None:
        self.read, self.files, self.before, self.stop = read, read.files, read.before, stop
        self.known = {name: digest for name in self.files if (digest := _recall(self._memo(name)))}
        names = sorted(self.files.keys() - self.known.keys(), key=self._size, reverse=True)
        self.pending = {name: pool.submit(self._hash, name) for name in names}

    def _size(self, name: str) -> int:
        return self.before[name][2]

    def _memo(self, name: str) -> Path:
        key = repr((self.files[name].resolve(), self.before[name]))
        return cache_dir("hashes") / hashlib.sha256(key.encode()).hexdigest()

    def _hash(self, name: str) -> str:
        began, digest = time.time_ns(), hashlib.sha256()
        for piece in takewhile(lambda _: not self.stop.is_set(), pieces_of(self.files[name])):
            digest.update(piece)
        settled = began - self.before[name][4] > SETTLED_NS and _identity(self.files[name]) == self.before[name]
        if settled and self._size(name) >= REMEMBERED_FROM and not self.stop.is_set():
            with suppress(OSError):
                _remember(self._memo(name), digest.hexdigest())
        return digest.hexdigest()

    def origin(self) -> Origin:
        hashes = self.known | {name: future.result() for name, future in self.pending.items()}
        self.read.require_unchanged()
        source = self.read.source
        return Origin(repo=source.repo, revision=source.revision, files=dict(sorted(hashes.items())))


@contextmanager
def hashing(read: Input) -> Iterator[Hashes]:
    stop = threading.Event()
    with ThreadPoolExecutor(min(cores(), 4), initializer=yield_to_others) as pool:
        try:
            yield Hashes(read, pool, stop)
        finally:
            stop.set()
