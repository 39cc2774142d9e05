"""Provides portable file operations: links, long paths, fsync, direct I/O and in-memory files."""

import os
import shutil
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    from portkit.system import windows
else:
    import fcntl
    import resource

PAGE = 4096
DIRECT = getattr(os, "O_DIRECT", 0)
HAS_SYMLINKS = sys.platform != "win32"  # on Windows, an ordinary account can't create them
SHORT_PATH = 110  # a longer folder path leaves too little of Windows' 260-character limit for the files in it


def link(path: Path, target: Path, ours: bool = True) -> Path:
    """Make `path` a symlink to `target`, or failing that a hard link, or failing that a copy.

    A hard link updates the target's ctime, so it is tried only if `ours` says that the file is portkit's own.
    """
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
    """Return where to create links to files in `near`: None (anywhere), or `near` if they must be hard links."""
    return None if HAS_SYMLINKS else near


def long_path(path: Path, always: bool = False) -> Path:
    """Return an absolute path. On Windows, a long one gets the prefix that lifts the 260-character limit."""
    text = os.path.abspath(path)  # noqa: PTH100
    if sys.platform != "win32" or (len(text) <= SHORT_PATH and not always) or text.startswith("\\\\?\\"):
        return path.absolute()
    return Path("\\\\?\\" + (f"UNC{text[1:]}" if text.startswith("\\\\") else text))


def real_path(path: Path) -> Path:
    """Resolve symlinks, except on Windows, where that turns a mapped drive into a share and can fail on long paths."""
    return long_path(Path(os.path.abspath(path))) if sys.platform == "win32" else path.resolve()  # noqa: PTH100


def change_time(path: Path, status: os.stat_result) -> int:
    """Return when a file's content or attributes last changed, in nanoseconds. Setting its mtime updates this too."""
    if sys.platform == "win32":
        return max(windows.change_time(path), status.st_ctime_ns)
    return status.st_ctime_ns


def remove_tree(folder: Path) -> None:
    """Remove as much of a folder as possible, including read-only files such as git's, which Windows won't delete."""
    shutil.rmtree(folder, ignore_errors=True)
    for path in folder.rglob("*") if sys.platform == "win32" and folder.exists() else ():
        with suppress(OSError):
            path.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=True)


def is_ours(path: Path) -> bool:
    """Return whether a path belongs to this user and is not a symlink."""
    return not path.is_symlink() and (sys.platform == "win32" or path.stat().st_uid == os.geteuid())


def umask() -> int:
    """Return the umask. Reading it means setting it, so a file that another thread creates meanwhile may be private."""
    os.umask(mask := os.umask(0o077))
    return mask


def most_open_files() -> int:
    if sys.platform == "win32":
        return 512  # the C runtime's limit on open streams
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


def _sync(descriptor: int) -> None:
    with suppress(OSError):  # not every file system supports F_FULLFSYNC
        if sys.platform == "darwin":  # where fsync leaves the data in the drive's own cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def flush(path: Path) -> None:
    """Flush a file or folder to disk. Windows can flush only a file that is open for writing, and no folders."""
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


def write_chunks(descriptor: int, chunks: Iterable[memoryview], final: bool) -> None:
    """Write chunks to a file descriptor, and fsync it if the file is `final`.

    On Linux, a final file's whole pages bypass the page cache. That saves a copy and keeps the disk busy throughout.
    """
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
                count, direct = 0, False  # O_DIRECT may be unsupported; any other error recurs on the retry
            position, chunk = position + count, chunk[count:]
    if final:
        _sync(descriptor)
