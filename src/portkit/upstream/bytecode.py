"""Keeps __pycache__ out of llama.cpp's tree, and leaves every other module's bytecode to Python.

Turning bytecode off would do the first, but a library that was installed uncompiled would be compiled in every run.
"""

import sys
from importlib import machinery
from importlib.abc import PathEntryFinder
from pathlib import Path
from types import CodeType

from portkit.machine import cache_dir


class _Loader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        prefix, sys.pycache_prefix = sys.pycache_prefix, str(cache_dir("bytecode"))
        try:
            return super().get_code(fullname)
        finally:
            sys.pycache_prefix = prefix


def keep_in_cache(tree: Path) -> None:
    """Call it before anything is imported from the tree."""
    root = tree.resolve()
    usual = machinery.FileFinder.path_hook(  # all three kinds, as a virtual environment may lie in the tree
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_Loader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def finder(folder: str) -> PathEntryFinder:
        if not Path(folder).resolve().is_relative_to(root):
            raise ImportError("not in the tree")
        return usual(folder)

    sys.path_hooks.insert(0, finder)
