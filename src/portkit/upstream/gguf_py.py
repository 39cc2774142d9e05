"""The pinned gguf-py's decoders, which know types that the gguf package lacks."""

import importlib
import sys
from functools import cache
from types import ModuleType

from portkit.upstream.sync import ensure_tree
from portkit.upstream.tree import importing, pin

NAME = "portkit_pinned_gguf"


@cache
def quants() -> ModuleType:
    """Under a name of its own, so that the caller's `gguf` stays what it was."""
    package = sys.modules[NAME] = ModuleType(NAME)
    package.__path__ = [str(ensure_tree(pin()) / "gguf-py/gguf")]
    importlib.import_module("numpy")
    with importing():
        return importlib.import_module(f"{NAME}.quants")
