"""Reads text and JSON in any UTF encoding, with limits on size and nesting."""

import json
from pathlib import Path
from typing import Any

from portkit.errors import InputError, format_size

MAX_SETTINGS_BYTES = 32 * 2**20
MAX_TABLE_BYTES = 256 * 2**20  # vocabularies and shard indexes
MAX_NESTING = 100
LFS_POINTER = b"version https://git-lfs"


def check_download(path: Path, name: str) -> int:
    """Return a file's size, after checking that it exists, is readable, and is not a Git LFS pointer."""
    if not path.exists():
        what = "is a link to a file that is gone" if path.is_symlink() else "is missing"
        raise InputError(f"{name} {what}. Download it again.")
    if not path.is_file():
        raise InputError(f"{name} is not a file.")
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise InputError(f"{name} can't be read: {error.strerror}. Check its permissions.") from error
    if start == LFS_POINTER:
        raise InputError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`, or download it again.")
    return path.stat().st_size


def decode(data: bytes, name: str) -> str:
    """Decode bytes to text, with no byte-order mark and with Unix line endings."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: the text is not valid {error.encoding.upper()}. Save it as UTF-8."
        ) from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, name: str | None = None, limit: int = MAX_SETTINGS_BYTES) -> str:
    name = name or str(path)
    if (length := check_download(path, name)) > limit:
        raise InputError(
            f"{name} has {format_size(length)}, past the limit of {format_size(limit)}. Check that it's the right file."
        )
    return decode(path.read_bytes(), name)


def parse_json(text: str, name: str) -> Any:
    too_deep = InputError(f"{name} is nested past the limit of {MAX_NESTING} levels. Check that it's the right file.")
    if not text.strip():
        raise InputError(f"{name} is empty. Download it again.")
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Fix it (JSON has no comments or trailing commas), or download it again."
        ) from error
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{name} holds a number that is too long. Fix it, or download it again.") from error
    level = [document] if isinstance(document, (dict, list)) else []
    for _ in range(MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if type(child) in (dict, list)]
        if not level:
            return document
    raise too_deep


def parse_object(text: str, name: str) -> dict[str, Any]:
    document = parse_json(text, name)
    if not isinstance(document, dict):
        raise InputError(f"{name} must hold one JSON object, in braces. Fix it, or download it again.")
    return document
