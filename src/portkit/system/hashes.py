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
    """A file's `stat` fields. Like git, portkit treats a file as unchanged while they all stay the same."""

    device: int
    inode: int
    size: int
    written: int
    changed: int  # the ctime, which no program can set back
    access: tuple[int, ...]  # mode, owner, group and link count; changing one also updates `changed`

    @classmethod
    def of(cls, path: Path) -> "FileStatus | None":
        with suppress(OSError):
            s = path.stat()
            access = (s.st_mode, s.st_uid, s.st_gid, s.st_nlink)
            return cls(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, change_time(path, s), access)
        return None


def cached_sha256(path: Path, stop: threading.Event | None = None) -> str:
    """Return a file's sha256, from the cache if it is unchanged. Setting `stop` aborts, and the result is invalid."""
    start_time, before = time.time_ns(), FileStatus.of(path)
    key = hashlib.sha256(ascii((real_path(path), before and before[:5])).encode()).hexdigest()
    if key in _hashed_in_this_process:
        return _hashed_in_this_process[key]
    is_large = before is not None and before.size >= CACHED_FROM
    if is_large and isinstance(cached := HASHES.get(key), str):
        return cached
    digest, stop = hashlib.sha256(), stop or threading.Event()
    for chunk in takewhile(lambda _: not stop.is_set(), read_chunks(path)):
        digest.update(chunk)
    if before and start_time - before.changed > SETTLED_NS and FileStatus.of(path) == before and not stop.is_set():
        _hashed_in_this_process[key] = digest.hexdigest()
        if is_large:
            HASHES.put(key, digest.hexdigest())
    return digest.hexdigest()
