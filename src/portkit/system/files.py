"""Links, flushing and unbuffered writing."""

import fcntl
import os
from collections.abc import Iterable
from pathlib import Path

PAGE = 4096
DIRECT = getattr(os, "O_DIRECT", 0)


def link(path: Path, target: Path) -> Path:
    """Make `path` another name for `target`, which need not exist yet."""
    path.symlink_to(target.absolute())
    return path


def is_ours(path: Path) -> bool:
    """Whether it is this user's own, and no link to somewhere else."""
    return not path.is_symlink() and path.stat().st_uid == os.geteuid()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def store(descriptor: int, chunks: Iterable[memoryview], final: bool) -> None:
    """A final file's whole pages bypass the page cache. That saves a copy, and the disk works all along."""
    flags, position, direct = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0, final
    for chunk in chunks:
        while chunk:
            bypass = direct and position % PAGE == len(chunk) % PAGE == 0
            try:
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (DIRECT if bypass else 0))
                count = os.write(descriptor, chunk)
            except OSError:
                if not bypass:
                    raise
                count, direct = 0, False  # not every file system can; any other fault will show again
            position, chunk = position + count, chunk[count:]
    if final:
        os.fsync(descriptor)
