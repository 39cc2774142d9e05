"""Keeps Python's bytecode in portkit's cache, for code that has none beside it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from types import CodeType

from portkit.system.cache import cache_dir
from portkit.system.private_apis import replaced


@contextmanager
def bytecode_in_cache() -> Iterator[None]:
    """Read and write the bytecode of the modules that the block imports in the cache, and not beside their source."""
    original_get_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        try:
            return original_get_code(loader, name)
        except (EOFError, ValueError):  # the cached bytecode is truncated
            with suppress(OSError):
                Path(cache_from_source(loader.path)).unlink()
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

    with (
        replaced(sys, "pycache_prefix", str(cache_dir("bytecode"))),
        replaced(sys, "dont_write_bytecode", False),
        replaced(SourceFileLoader, "get_code", get_code),
    ):
        yield


def libraries_are_compiled() -> bool:
    """Return whether transformers was installed with its bytecode, as pip does and uv doesn't.

    Where Python can't write any, as in most containers, compiling torch and transformers doubles every start.
    """
    spec = find_spec("transformers")
    return not spec or Path(cache_from_source(Path(str(spec.origin)).with_name("modeling_utils.py"))).exists()
