"""Compiles and caches this folder's C kernels. Each has a portable fallback that gives the same bytes."""

import ctypes
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

from portkit.system import toolchain
from portkit.system.cache import DiskCache, is_intact, is_writable, record_sizes
from portkit.system.fingerprint import hash_inputs
from portkit.system.workspace import workspace

FLAGS = ("-O3", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC")


def load_kernels(name: str, *flags: str) -> ctypes.CDLL | None:
    """Return the library compiled from `name`.c, or None if it can't be compiled or PORTKIT_NO_KERNEL is set."""
    return (
        None if os.environ.get("PORTKIT_NO_KERNEL") else _load(Path(__file__).with_name(f"{name}.c"), (*FLAGS, *flags))
    )


@cache
def _load(source: Path, flags: tuple[str, ...]) -> ctypes.CDLL | None:
    key = hash_inputs(source, sorted(source.parent.glob("*.h")), flags)[:16]
    library = DiskCache("kernels").path(f"{source.stem}-{platform.system()}-{platform.machine()}-{key}.so")
    try:
        if is_intact(library):
            return toolchain.load(library)
        if not (compiler := toolchain.compiler("CC")):
            return None
        with workspace(library.parent if is_writable(library.parent) else None) as folder:
            subprocess.run(
                [*compiler, *flags, source, "-o", built := folder / "built.so"], check=True, capture_output=True
            )
            if is_writable(library.parent):
                record_sizes(built := built.replace(library))
            return toolchain.load(built)
    except (OSError, subprocess.CalledProcessError):
        return None
