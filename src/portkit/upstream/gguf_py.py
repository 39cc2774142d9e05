"""Imports the pinned gguf-py's dequantizers, which support types that the installed gguf package lacks."""

import importlib
import sys
from functools import cache
from types import ModuleType

from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import bytecode_in_cache, pin

NAME = "portkit_pinned_gguf"


@cache
def quants() -> ModuleType:
    """Return the pinned `gguf.quants`, imported under another name so that the caller's `gguf` is unaffected."""
    package = sys.modules[NAME] = ModuleType(NAME)
    package.__path__ = [str(ensure_tree(pin()) / "gguf-py/gguf")]
    importlib.import_module("numpy")
    with bytecode_in_cache():
        return importlib.import_module(f"{NAME}.quants")
