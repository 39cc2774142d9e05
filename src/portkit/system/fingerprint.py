"""Computes the fingerprint that decides whether a cached or released result is still up to date."""

import dataclasses
import hashlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from portkit.system.hashes import cached_sha256
from portkit.system.machine import library_versions

PACKAGE = Path(__file__).parents[1]


def fingerprint(*inputs: Any) -> str:
    """Return a hash of a result's inputs, of portkit's own code, and of the versions of its libraries.

    A Path stands for the content of its file, so moving an input doesn't change the hash. A dataclass stands for all
    of its fields, so a new option is covered without being listed.
    """
    return hash_inputs(inputs, code_hash(), library_versions())


def hash_inputs(*inputs: Any) -> str:
    """Return a hash of these inputs alone. Use it for compiler output, which doesn't depend on portkit's own code."""
    return hashlib.sha256(json.dumps(inputs, default=_as_json).encode()).hexdigest()


@cache
def code_hash() -> str:
    """Return a hash of every file in the installed package, with its patches and its built-in ports."""
    files = {
        (path := Path(folder, name)).relative_to(PACKAGE).as_posix(): path
        for folder, _, names in os.walk(PACKAGE, followlinks=True)  # in a clone, patches/ is a link
        for name in names
        if Path(folder).name != "__pycache__" and not name.startswith(".")
    }
    return hash_inputs(sorted(files.items()))


def _as_json(value: Any) -> Any:
    if isinstance(value, Path):
        return cached_sha256(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
