"""Links, flushing, unbuffered writing, and files in memory."""

import fcntl
import os
import resource
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from portkit.system.machine import require_disk, usable_memory

PAGE = 4096
DIRECT = getattr(os, "O_DIRECT", 0)


def link(path: Path, target: Path) -> Path:
    """Make `path` another name for `target`, which need not exist yet."""
    path.symlink_to(target.absolute())
    return path


@contextmanager
def spare_file(size: int, folder: Path) -> Iterator[Path]:
    """A file of zeros that other processes can open. It is in `folder` only if it can't be in memory."""
    if hasattr(os, "memfd_create") and size <= usable_memory():
        with os.fdopen(os.memfd_create("portkit"), "r+b") as file:
            file.truncate(size)
            yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    else:
        require_disk(folder, size)
        with tempfile.NamedTemporaryFile(dir=folder) as named:
            named.truncate(size)
            yield Path(named.name)


def is_ours(path: Path) -> bool:
    """Whether it is this user's own, and no link to somewhere else."""
    return not path.is_symlink() and path.stat().st_uid == os.geteuid()


def umask() -> int:
    """It can be read only by setting it. A file that another thread makes meanwhile is at worst private."""
    os.umask(mask := os.umask(0o077))
    return mask


def most_open_files() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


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
