"""Imports the pinned gguf-py, which supports types that the installed gguf package lacks."""

import importlib
import sys
from functools import cache
from types import ModuleType

from portkit.system.bytecode import bytecode_in_cache
from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import pin

NAME = "portkit_pinned_gguf"


@cache
def module(name: str) -> ModuleType:
    """Return a module of the pinned `gguf`, imported under another name so that the caller's `gguf` is unaffected."""
    package = sys.modules.setdefault(NAME, ModuleType(NAME))
    package.__path__ = [str(ensure_tree(pin()) / "gguf-py/gguf")]
    importlib.import_module("numpy")
    with bytecode_in_cache():
        return importlib.import_module(f"{NAME}.{name}")
