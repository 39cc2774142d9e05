"""Links, flushing, unbuffered writing, and files in memory."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from portkit.system.machine import require_disk, usable_memory

if sys.platform == "win32":
    from portkit.system import windows
else:
    import fcntl
    import resource

PAGE = 4096
DIRECT = getattr(os, "O_DIRECT", 0)
HAS_SYMLINKS = sys.platform != "win32"  # where an ordinary account can make none
SHORT_PATH = 110  # characters, after which a folder leaves too few of Windows' 260 for what is put in it


def link(path: Path, target: Path, ours: bool = True) -> Path:
    """Make `path` stand for `target`. A hard link moves a file's change time, so only `ours` get one."""
    with suppress(OSError):
        if HAS_SYMLINKS:
            path.symlink_to(target.absolute())
            return path
    with suppress(OSError):
        if ours:
            path.hardlink_to(target)
            return path
    return Path(shutil.copyfile(target, path))


def links_folder(near: Path) -> Path | None:
    """The parent for a workspace of links to files in that folder. Hard links stay on their own disk."""
    return None if HAS_SYMLINKS else near


def long_path(path: Path, always: bool = False) -> Path:
    """An absolute path, spelt so that Windows lets it grow past 260 characters."""
    text = os.path.abspath(path)  # noqa: PTH100
    if sys.platform != "win32" or (len(text) <= SHORT_PATH and not always) or text.startswith("\\\\?\\"):
        return path.absolute()
    return Path("\\\\?\\" + (f"UNC{text[1:]}" if text.startswith("\\\\") else text))


def real_path(path: Path) -> Path:
    """With its links resolved. On Windows that would turn a mapped drive into a share, and can fail on a long path."""
    return long_path(Path(os.path.abspath(path))) if sys.platform == "win32" else path.resolve()  # noqa: PTH100


def change_time(path: Path, status: os.stat_result) -> int:
    """When its content or its attributes last changed, in nanoseconds. Setting its other times moves this one."""
    if sys.platform == "win32":
        return max(windows.change_time(path), status.st_ctime_ns)
    return status.st_ctime_ns


def remove_tree(folder: Path) -> None:
    """As far as it can be. Windows doesn't remove a read-only file, as git's are."""
    shutil.rmtree(folder, ignore_errors=True)
    for path in folder.rglob("*") if sys.platform == "win32" and folder.exists() else ():
        with suppress(OSError):
            path.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def memory_file(size: int, folder: Path) -> Iterator[Path]:
    """A file of zeros that other processes can open. It is in `folder` only if it can't be in memory."""
    if hasattr(os, "memfd_create") and size <= usable_memory():
        with os.fdopen(os.memfd_create("portkit"), "r+b") as file:
            file.truncate(size)
            yield Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    else:
        require_disk(folder, size)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
            (path := Path(own, "spare")).touch()
            os.truncate(path, size)
            yield path


def is_ours(path: Path) -> bool:
    """Whether it is this user's own, and no link to somewhere else."""
    return not path.is_symlink() and (sys.platform == "win32" or path.stat().st_uid == os.geteuid())


def umask() -> int:
    """It can be read only by setting it. A file that another thread makes meanwhile is at worst private."""
    os.umask(mask := os.umask(0o077))
    return mask


def most_open_files() -> int:
    if sys.platform == "win32":
        return 512  # the C library's streams
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _sync(descriptor: int) -> None:
    with suppress(OSError):  # not every file system can
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def flush(path: Path) -> None:
    """Windows flushes only what is open for writing, and no folder."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def _bypass_cache(descriptor: int, on: bool) -> None:
    if sys.platform == "linux":
        fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~DIRECT | (DIRECT if on else 0))


def store(descriptor: int, chunks: Iterable[memoryview], final: bool) -> None:
    """On Linux a final file's whole pages bypass the page cache. That saves a copy, and the disk works all along."""
    position, direct = 0, final
    for chunk in chunks:
        while chunk:
            bypass = direct and position % PAGE == len(chunk) % PAGE == 0
            try:
                _bypass_cache(descriptor, bypass)
                count = os.write(descriptor, chunk)
            except OSError:
                if not bypass:
                    raise
                count, direct = 0, False  # not every file system can; any other fault will show again
            position, chunk = position + count, chunk[count:]
    if final:
        _sync(descriptor)
