"""Tells the pinned tree by its files alone, for a machine without git, or one whose git has changed the line ends."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from portkit.system.cache import cache_dir
from portkit.system.files import long_path

IGNORED = {".git", "__pycache__", ".DS_Store"}


def _files(tree: Path) -> dict[str, os.DirEntry[str]]:
    found, waiting = {}, [("", os.fspath(long_path(tree, always=True)))]
    while waiting:
        prefix, folder = waiting.pop()
        for entry in (each for each in os.scandir(folder) if each.name not in IGNORED):
            if entry.is_dir():
                waiting.append((f"{prefix}{entry.name}/", entry.path))
            else:
                found[prefix + entry.name] = entry
    return dict(sorted(found.items()))


def digest(tree: Path) -> str:
    whole = hashlib.sha256()
    for name, entry in _files(tree).items():
        data = Path(entry).read_bytes()
        text = data if b"\0" in data else data.replace(b"\r\n", b"\n")
        whole.update(os.fsencode(name) + b"\0" + hashlib.sha256(text).digest())
    return whole.hexdigest()


def has_digest(tree: Path, wanted: str) -> bool:
    """A match is remembered for as long as every file keeps its size and time."""
    seen = [(name, entry.stat().st_size, entry.stat().st_mtime_ns) for name, entry in _files(tree).items()]
    memo = cache_dir("trees") / hashlib.sha256(repr((str(tree), wanted, seen)).encode()).hexdigest()
    if memo.exists():
        return True
    if matches := digest(tree) == wanted:
        with suppress(OSError):
            memo.touch()
    return matches
