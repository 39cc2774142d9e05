"""Temporary folders that never outlive a run for long, and atomic publishing from them."""

import fcntl
import json
import os
import shutil
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

PREFIX = ".portkit-tmp-"
ALIVE = ".alive"
JOURNAL = "publishing.json"


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[bool]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:  # busy, or a file system without locks
            held = False
        yield held
    finally:
        os.close(descriptor)


def _sweep(parent: Path) -> None:
    """Clear up after killed runs. A live run holds the lock on its ALIVE file."""
    for folder in parent.glob(PREFIX + "*"):
        with suppress(OSError, ValueError):
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            with _locked(folder / ALIVE, wait=False) as abandoned:
                if abandoned:
                    _finish_publishing(folder)
                    shutil.rmtree(folder)


@contextmanager
def workspace(parent: Path | None = None) -> Iterator[Path]:
    """A private folder in `parent` (by default the system's), removed afterwards."""
    parent = (parent or Path(tempfile.gettempdir())).resolve()
    with _locked(parent):
        _sweep(parent)
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        lock = _locked(folder / ALIVE)
        lock.__enter__()
    try:
        yield folder
    finally:
        if not (folder / JOURNAL).exists():
            shutil.rmtree(folder, ignore_errors=True)
        lock.__exit__(None, None, None)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(folder: Path, names: Mapping[str, str], entry: str | None = None) -> None:
    """Move finished files from a workspace into its parent, as one set.

    Several renames can't be one atomic step. So `entry`, the shard through which a split model is opened, is taken
    away first and comes back last: no mix of old and new shards ever loads. A journal lets the next run in that
    folder complete the renames after a kill.
    """
    for part in names:
        flush(folder / part)
    (folder / "journal").write_text(json.dumps({"names": dict(names), "entry": entry}))
    flush(folder / "journal")
    with _locked(folder.parent):
        _sweep(folder.parent)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        try:
            (folder / "journal").rename(folder / JOURNAL)
            _finish_publishing(folder)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _finish_publishing(folder: Path) -> None:
    if not (folder / JOURNAL).exists():
        return
    journal = json.loads((folder / JOURNAL).read_text())
    waiting = {Path(part).name: Path(name).name for part, name in journal["names"].items() if (folder / part).exists()}
    if journal["entry"] in waiting.values():
        (folder.parent / journal["entry"]).unlink(missing_ok=True)
    for part in sorted(waiting, key=lambda part: waiting[part] == journal["entry"]):
        (folder / part).replace(folder.parent / waiting[part])
    with suppress(OSError):  # some file systems can't sync a folder
        flush(folder.parent)
    (folder / JOURNAL).unlink()


def write_atomically(path: Path, text: str) -> None:
    with workspace(path.parent) as folder:
        (folder / "text").write_text(text, encoding="utf-8")
        publish(folder, {"text": path.name})
