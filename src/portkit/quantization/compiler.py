"""Loads this folder's C kernels, from the wheel or compiled into the cache. Each has a fallback with the same bytes."""

import ctypes
import os
import platform
import subprocess
from functools import cache
from pathlib import Path

from portkit.system import toolchain
from portkit.system.cache import BUNDLE, DiskCache, is_intact, is_writable, record_sizes
from portkit.system.fingerprint import hash_inputs
from portkit.system.workspace import workspace

FLAGS = ("-O3", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC")
KERNELS = {"q8_0": (), "blocks": ("-O2", "-fno-math-errno"), "compare": ()}  # with each one's own flags
VECTOR_FLAGS = {"AVX512": ("-mavx512f", "-mavx512dq"), "AVX2": ("-mavx2",)}  # by torch's name for the instructions


def load_kernels(name: str, *vector_flags: str) -> ctypes.CDLL | None:
    """Return the library compiled from `name`.c, or None if it can't be compiled or PORTKIT_NO_KERNEL is set."""
    return None if os.environ.get("PORTKIT_NO_KERNEL") else _load(name, vector_flags)


def _recipe(name: str, vector_flags: tuple[str, ...]) -> tuple[str, list[str | Path]]:
    """Return a library's file name, which changes with its source and flags, and the compiler's arguments."""
    source, flags = Path(__file__).with_name(f"{name}.c"), (*FLAGS, *KERNELS[name], *vector_flags)
    key = hash_inputs(source, sorted(source.parent.glob("*.h")), flags)[:16]
    return f"{name}-{platform.system()}-{platform.machine()}-{key}.so", [*flags, source]


@cache
def _load(name: str, vector_flags: tuple[str, ...]) -> ctypes.CDLL | None:
    file_name, arguments = _recipe(name, vector_flags)
    library = DiskCache("kernels").path(file_name)
    try:
        if ready := next(filter(is_intact, (BUNDLE / "kernels" / file_name, library)), None):
            return toolchain.load(ready)
        if not (compiler := toolchain.compiler("CC")):
            return None
        with workspace(library.parent if is_writable(library.parent) else None) as folder:
            subprocess.run([*compiler, *arguments, "-o", built := folder / "built.so"], check=True, capture_output=True)
            if is_writable(library.parent):
                record_sizes(built := built.replace(library))
            return toolchain.load(built)
    except (OSError, subprocess.CalledProcessError):
        return None


def compile_every_kernel(folder: Path) -> None:
    """Compile each kernel into `folder`, once for each vector width that this family of processors has."""
    has_widths = platform.machine().lower() in ("x86_64", "amd64") and toolchain.ALIGNS_WIDE_VECTORS
    folder.mkdir()
    for name in KERNELS:
        for vector_flags in [(), *(VECTOR_FLAGS.values() if has_widths else ())]:
            file_name, arguments = _recipe(name, vector_flags)
            subprocess.run([*(toolchain.compiler("CC") or ["cc"]), *arguments, "-o", folder / file_name], check=True)
