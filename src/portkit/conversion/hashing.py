"""Hashes a source's files in the background, while the worker imports and writes."""

import hashlib
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from portkit.checkpoint.remote import Remote
from portkit.checkpoint.source import Source
from portkit.conversion.manifest import Origin
from portkit.errors import ConversionError
from portkit.system.files import change_time, real
from portkit.system.machine import cores, file_sha256, pieces_of, yield_to_others
from portkit.system.storage import cache_dir
from portkit.system.workspace import write_atomically

REMEMBERED_FROM = 2**26  # bytes
MOST_REMEMBERED = 2000  # files
SETTLED_NS = 3 * 10**9  # a file changed more recently could change again within its clock's resolution


class Identity(NamedTuple):
    """As git does, take a file to be unchanged while all of these are."""

    device: int
    inode: int
    size: int
    written: int
    changed: int  # no program can set this time back
    access: tuple[int, ...]  # a change of these moves that time too

    @classmethod
    def of(cls, path: Path) -> "Identity | None":
        with suppress(OSError):
            s = path.stat()
            access = (s.st_mode, s.st_uid, s.st_gid, s.st_nlink)
            return cls(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, change_time(path, s), access)
        return None


def identities(*sources: Source | None) -> dict[Path, Identity | None]:
    """Of the files in their folders, taken before any is read."""
    paths = (each.folder / name for each in sources if each and each.folder for name in each.names)
    return {path: Identity.of(path) for path in paths}


def changed(name: str) -> ConversionError:
    return ConversionError(f"{name} changed during the conversion. Let its writer finish, and run it again.")


class Input:
    """Files that a conversion reads, so that any change to them shows."""

    def __init__(
        self,
        source: Source,
        files: Mapping[str, Path],
        seen: Mapping[Path, Identity | None] = {},
        streamed: Mapping[str, Remote] = {},
    ) -> None:
        self.source, self.files, self.streamed = source, dict(sorted(files.items())), streamed
        found = {name: seen.get(path) or Identity.of(path) for name, path in self.files.items()}
        if gone := [name for name, identity in found.items() if not identity]:
            raise changed(gone[0])
        self.before = {name: identity for name, identity in found.items() if identity}

    def here(self) -> "Input":
        """On any machine that shares the files. Only their sizes and times are the same on all."""
        twin = Input(self.source, self.files)
        if other := [name for name in self.files if twin.before[name][2:5] != self.before[name][2:5]]:
            raise changed(other[0])
        return twin

    def require_unchanged(self, hashes: Mapping[str, str] = {}) -> None:
        """After a chmod or a new link the times tell nothing, and the file is hashed again."""
        for name, path in self.files.items():
            if (now := Identity.of(path)) == (before := self.before[name]):
                continue
            if not now or now[:4] != before[:4] or now.access == before.access:
                raise changed(name)
            if name in hashes and file_sha256(path) != hashes[name]:
                raise changed(name)


@contextmanager
def watching(inputs: Sequence[Input]) -> Iterator[None]:
    """If the block fails and an input has changed, then that is the cause."""
    try:
        yield
    except Exception:
        for each in inputs:
            each.require_unchanged()
        raise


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
        return self.before[name].size

    def _memo(self, name: str) -> Path:
        key = repr((real(self.files[name]), self.before[name][:5]))
        return cache_dir("hashes") / hashlib.sha256(key.encode()).hexdigest()

    def _hash(self, name: str) -> str:
        began, digest = time.time_ns(), hashlib.sha256()
        for piece in takewhile(lambda _: not self.stop.is_set(), pieces_of(self.files[name])):
            digest.update(piece)
        settled = began - self.before[name].changed > SETTLED_NS and Identity.of(self.files[name]) == self.before[name]
        if settled and self._size(name) >= REMEMBERED_FROM and not self.stop.is_set():
            with suppress(OSError):
                _remember(self._memo(name), digest.hexdigest())
        return digest.hexdigest()

    def origin(self) -> Origin:
        hashes = self.known | {name: future.result() for name, future in self.pending.items()}
        self.read.require_unchanged(hashes)
        hashes |= {name: remote.sha256() for name, remote in self.read.streamed.items()}
        source, files = self.read.source, dict(sorted(hashes.items()))
        return Origin(repo=source.repo, revision=source.revision, subfolder=source.subfolder, files=files)


@contextmanager
def hashing(read: Input) -> Iterator[Hashes]:
    stop = threading.Event()
    with ThreadPoolExecutor(min(cores(), 4), initializer=yield_to_others) as pool:
        try:
            yield Hashes(read, pool, stop)
        finally:
            stop.set()
