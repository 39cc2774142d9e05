"""Creates temporary folders, removes those left by killed runs, and moves finished files into place atomically."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from portkit.errors import ConversionError
from portkit.system.cache import exclusive_lock
from portkit.system.files import flush, is_ours, real_path, remove_tree
from portkit.system.signals import uninterrupted

PREFIX = ".portkit-tmp-"
ALIVE = ".alive"
JOURNAL = "publishing.json"
STARTING_SECONDS = 60


def recover(parent: Path) -> None:
    """Finish or remove the workspaces of killed runs. A live run locks its ALIVE file before it writes anything."""
    for folder in parent.glob(PREFIX + "*"):
        with suppress(OSError, ValueError):  # filelock's Timeout is an OSError
            used = any(entry.name != ALIVE for entry in folder.iterdir())
            if is_ours(folder) and (used or time.time() - folder.stat().st_mtime > STARTING_SECONDS):
                with FileLock(folder / ALIVE, timeout=0):
                    _finish_moves(folder)
                remove_tree(folder)


@contextmanager
def workspace(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private temporary folder in `parent` (by default the system's), and remove it afterwards."""
    parent = real_path(parent or Path(tempfile.gettempdir()))
    recover(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):  # no locks on this file system, so `recover` skips it too
                stack.enter_context(FileLock(folder / ALIVE, thread_local=False))
            yield folder
    finally:
        if not (folder / JOURNAL).exists():
            remove_tree(folder)


def move_into_place(folder: Path, names: Mapping[str, str], entry: str | None = None) -> None:
    """Move finished files from a workspace into its parent, as one set.

    Several renames can't be one atomic step. So `entry`, the shard through which a split model is opened, is
    removed first and moved in last: no mix of old and new shards ever loads. A journal lets the next run in that
    folder complete the renames after a kill.
    """
    for part in names:
        flush(folder / part)
    (folder / "journal").write_text(json.dumps({"names": dict(names), "entry": entry}))
    flush(folder / "journal")
    recover(folder.parent)
    with uninterrupted():
        (folder / "journal").rename(folder / JOURNAL)
        try:
            _finish_moves(folder)
        except PermissionError as error:  # Windows doesn't replace a file that is open or mapped
            name = Path(error.filename2 or error.filename)
            raise ConversionError(
                f"{name} can't be replaced, probably because a program has it open. Close that, and run this again. "
                f"Until then, what is finished waits in {folder.name}."
            ) from error


def _finish_moves(folder: Path) -> None:
    if not (folder / JOURNAL).exists():
        return
    journal = json.loads((folder / JOURNAL).read_text())
    waiting = {Path(part).name: Path(name).name for part, name in journal["names"].items() if (folder / part).exists()}
    with exclusive_lock("publishing"):  # or two runs to one path could interleave their files
        if journal["entry"] in waiting.values():
            (folder.parent / journal["entry"]).unlink(missing_ok=True)
        for part in sorted(waiting, key=lambda part: waiting[part] == journal["entry"]):
            (folder / part).replace(folder.parent / waiting[part])
    with suppress(OSError):  # some file systems can't sync a folder
        flush(folder.parent)
    (folder / JOURNAL).unlink()


def write_atomically(path: Path, text: str) -> None:
    with workspace(path.parent) as folder:
        (folder / "text").write_bytes(text.encode())
        flush(folder / "text")
        (folder / "text").replace(path)
