"""Keeps a long job's finished parts in a folder that outlives a kill, so that the same job can resume from them."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from filelock import FileLock, Timeout

from portkit.errors import OutOfResources
from portkit.system.files import flush, is_ours, remove_tree
from portkit.system.workspace import ALIVE, workspace

PREFIX = ".portkit-resume-"
T = TypeVar("T")


@contextmanager
def resume_folder(parent: Path, job: str, key: str, is_retried: Callable[[Exception], bool]) -> Iterator[Path]:
    """Yield a job's folder. It stays if the job is stopped, or will be tried again.

    `job` and `key` are hashes: of what it writes, and of its inputs. Its folders for other inputs are removed.
    """
    folder, is_finished = parent.absolute() / f"{PREFIX}{job[:8]}-{key[:12]}", False
    for other in set(folder.parent.glob(f"{PREFIX}{job[:8]}-*")) - {folder}:
        with ExitStack() as stack:
            is_abandoned = is_ours(other) and _lock(other, stack)
        if is_abandoned:
            remove_tree(other)
    folder.mkdir(mode=0o700, exist_ok=True)
    with ExitStack() as stack:
        if not is_ours(folder) or not _lock(folder, stack):
            yield stack.enter_context(workspace(parent))
            return
        try:
            yield folder
            is_finished = True
        except Exception as error:
            is_finished = not isinstance(error, OutOfResources) and not is_retried(error)
            raise
        finally:
            stack.close()
            if is_finished or not has_progress(folder):
                remove_tree(folder)


def has_progress(folder: Path) -> bool:
    """Return whether any part is finished. Hidden files don't count."""
    return any(not entry.name.startswith(".") for entry in folder.iterdir())


def _lock(folder: Path, stack: ExitStack) -> bool:
    """Lock the folder until the stack closes. Return False if the same job is running in it."""
    with suppress(OSError, NotImplementedError):  # this file system has no locks
        try:
            stack.enter_context(FileLock(folder / ALIVE, timeout=0, thread_local=False))
        except Timeout:
            return False
    return True


@contextmanager
def _whole_file(path: Path) -> Iterator[Any]:
    """Yield a binary file that gets the name `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (unfinished := path.with_name(f".{path.name}")).open("wb") as file:
        yield file
    flush(unfinished)
    unfinished.replace(path)


def remembered(path: Path, compute: Callable[[], T]) -> T:
    """Return what an earlier run stored at `path` as JSON, or else compute it and store it."""
    if not path.exists():
        text = json.dumps(compute())
        with _whole_file(path) as file:
            file.write(text.encode())
    return cast(T, json.loads(path.read_bytes()))


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    import numpy as np

    with _whole_file(path) as file:
        np.savez(file, **arrays)


def load_arrays(path: Path) -> dict[str, Any]:
    """Return what `save_arrays` stored, or nothing if there is no such file."""
    import numpy as np

    if not path.exists():
        return {}
    with np.load(path) as arrays:
        return dict(arrays)
