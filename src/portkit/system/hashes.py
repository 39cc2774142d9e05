"""Hashes files, and caches the hashes of large ones for as long as they don't change."""

import hashlib
import threading
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from portkit.system.cache import DiskCache
from portkit.system.files import change_time, real_path
from portkit.system.machine import read_chunks

CACHED_FROM = 2**26  # bytes
HASHES = DiskCache("hashes")
SETTLED_NS = 3 * 10**9  # a file changed more recently could change again within its clock's resolution

_hashed_in_this_process: dict[str, str] = {}


class FileStatus(NamedTuple):
    """What `stat` says of a file. As git does, portkit takes a file to be unchanged while all of this is."""

    device: int
    inode: int
    size: int
    written: int
    changed: int  # no program can set this time back
    access: tuple[int, ...]  # a change of these moves that time too

    @classmethod
    def of(cls, path: Path) -> "FileStatus | None":
        with suppress(OSError):
            s = path.stat()
            access = (s.st_mode, s.st_uid, s.st_gid, s.st_nlink)
            return cls(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, change_time(path, s), access)
        return None


def cached_sha256(path: Path, stop: threading.Event | None = None) -> str:
    """Return a file's sha256, from the cache if the file is unchanged. Once `stop` is set, the result is useless."""
    began, before = time.time_ns(), FileStatus.of(path)
    key = hashlib.sha256(ascii((real_path(path), before and before[:5])).encode()).hexdigest()
    if key in _hashed_in_this_process:
        return _hashed_in_this_process[key]
    is_large = before is not None and before.size >= CACHED_FROM
    if is_large and isinstance(known := HASHES.get(key), str):
        return known
    digest, stop = hashlib.sha256(), stop or threading.Event()
    for piece in takewhile(lambda _: not stop.is_set(), read_chunks(path)):
        digest.update(piece)
    if before and began - before.changed > SETTLED_NS and FileStatus.of(path) == before and not stop.is_set():
        _hashed_in_this_process[key] = digest.hexdigest()
        if is_large:
            HASHES.put(key, digest.hexdigest())
    return digest.hexdigest()
