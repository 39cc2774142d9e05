"""Recognizes the pinned llama.cpp tree by a hash of its files, for when git is missing or has changed line endings."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from portkit.system.cache import cache_dir
from portkit.system.files import long_path

IGNORED = {".git", "__pycache__", ".DS_Store"}


def _list_files(tree: Path) -> dict[str, os.DirEntry[str]]:
    files, pending = {}, [("", os.fspath(long_path(tree, always=True)))]
    while pending:
        prefix, folder = pending.pop()
        for entry in (each for each in os.scandir(folder) if each.name not in IGNORED):
            if entry.is_dir():
                pending.append((f"{prefix}{entry.name}/", entry.path))
            else:
                files[prefix + entry.name] = entry
    return dict(sorted(files.items()))


def digest(tree: Path) -> str:
    tree_hash = hashlib.sha256()
    for name, entry in _list_files(tree).items():
        data = Path(entry).read_bytes()
        text = data if b"\0" in data else data.replace(b"\r\n", b"\n")
        tree_hash.update(os.fsencode(name) + b"\0" + hashlib.sha256(text).digest())
    return tree_hash.hexdigest()


def has_digest(tree: Path, wanted: str) -> bool:
    """Return whether a tree has this digest. A match is cached while every file keeps its size and mtime."""
    file_stats = [(name, entry.stat().st_size, entry.stat().st_mtime_ns) for name, entry in _list_files(tree).items()]
    marker = cache_dir("trees") / hashlib.sha256(repr((str(tree), wanted, file_stats)).encode()).hexdigest()
    if marker.exists():
        return True
    if matches := digest(tree) == wanted:
        with suppress(OSError):
            marker.touch()
    return matches
