"""Manages portkit's cache folder, which may be read-only, and in which any file may be truncated."""

import atexit
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any

import platformdirs
from filelock import FileLock, Timeout

from portkit.system.files import long_path

SEALS = ".sizes"
# What a platform wheel installs beside the package, so that nothing has to be fetched or compiled into the cache.
BUNDLE = Path(__file__).parents[2] / "portkit_bundle"


def cache_dir(*parts: str) -> Path:
    """Return a folder in the cache, and create it if possible."""
    root = Path(os.environ.get("PORTKIT_CACHE") or platformdirs.user_cache_dir("portkit"))
    folder = long_path(root).joinpath(*parts)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class DiskCache:
    """Stores results as JSON in a cache folder. A missing or damaged entry is a cache miss, not an error."""

    name: str
    most: int = 2000  # the maximum number of entries; beyond it, the oldest are removed

    def path(self, key: str) -> Path:
        """Return an entry's path. For a result that isn't JSON, such as a library, the caller writes there itself."""
        return cache_dir(self.name) / key

    def get(self, key: str) -> Any:
        with suppress(OSError, ValueError):
            return json.loads(self.path(key).read_text())
        return None

    def put(self, key: str, value: Any) -> None:
        with suppress(OSError):
            with NamedTemporaryFile("w", dir=self.path(key).parent, prefix=".", delete=False) as file:
                json.dump(value, file)
            Path(file.name).replace(self.path(key))
            entries = list(self.path(key).parent.iterdir())
            for old in (
                sorted(entries, key=lambda path: path.stat().st_mtime)[: -self.most] if entries[self.most :] else ()
            ):
                old.unlink()


def is_writable(folder: Path) -> bool:
    return os.access(folder, os.W_OK | os.X_OK)


@cache
def temporary_cache() -> Path:
    """Return a folder for what can't be written to the cache. It is removed when this process exits."""
    folder = TemporaryDirectory(prefix="portkit-")
    atexit.register(folder.cleanup)
    return Path(folder.name)


@contextmanager
def exclusive_lock(name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keep other runs out of the block. Nobody writes to a read-only cache, so there it needs no lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            lock = FileLock(cache_dir("locks") / name)
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                on_wait()
                stack.enter_context(lock)
        yield


def record_sizes(*paths: Path) -> None:
    """Record these files' sizes for `is_intact`. A truncated program or library would crash with no message."""
    for path in paths:
        (path.parent / SEALS).mkdir(exist_ok=True)
        (path.parent / SEALS / path.name).write_text(f"{path.stat().st_size}\n")


def is_intact(path: Path) -> bool:
    """Return whether a file exists and has the size that `seal` recorded, if it recorded one."""
    size_file = path.parent / SEALS / path.name
    return path.is_file() and (not size_file.exists() or size_file.read_bytes().strip() == b"%d" % path.stat().st_size)
