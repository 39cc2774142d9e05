"""Reports this machine's cores, memory, disk space and library versions, and has low-level I/O helpers."""

import ctypes
import hashlib
import mmap
import os
import platform
import re
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from portkit.errors import ConversionError, InputError, format_size
from portkit.version import __version__

THREADS = "PORTKIT_THREADS"
LIBRARIES = ("numpy", "peft", "safetensors", "sentencepiece", "tokenizers", "torch", "transformers")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def cores() -> int:
    """Return how many threads to run: PORTKIT_THREADS, or else one for each core that this process may use."""
    if (override := os.environ.get(THREADS, "")).isdecimal() and int(override):
        return int(override)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def lower_thread_priority() -> None:
    """Lower this thread's priority. Importing and hashing the output can't be spread over cores, so they go first."""
    if sys.platform == "linux":  # where a thread has a priority of its own
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + 4)


def reuse_freed_memory() -> None:
    """Have glibc keep freed buffers of a few megabytes. Else it gives them back, and each new one costs page faults.

    The limits are the highest that glibc would reach by itself.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**26)


def release_freed_memory() -> None:
    """Have glibc give back the holes in its heaps, which otherwise grow with each layer that a model runs."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def page_aligned(count: int) -> memoryview:
    """Return a page-aligned buffer of `count` bytes, as direct I/O needs."""
    pages = mmap.mmap(-1, count, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # with huge pages, writing the buffer takes fewer disk requests
        pages.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(pages)


def read_chunks(path: Path) -> Iterator[memoryview]:
    """Yield a file's bytes in chunks. They share one buffer, so each chunk overwrites the previous one."""
    buffer = memoryview(bytearray(2**19))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            yield buffer[:count]


def usable_memory() -> int:
    """Return how many bytes of memory a model may use. PORTKIT_MEMORY_GB overrides it."""
    import psutil

    if override := os.environ.get("PORTKIT_MEMORY_GB"):
        if not re.fullmatch(r"\d*\.?\d+", override):
            raise InputError(f"PORTKIT_MEMORY_GB is {override!r}. Set it to a number of gigabytes, such as 8.")
        return int(float(override) * 1e9)
    available = psutil.virtual_memory().available
    cgroup_limit = Path("/sys/fs/cgroup/memory.max")
    if cgroup_limit.is_file() and (limit := cgroup_limit.read_text().strip()).isdigit():
        available = min(available, int(limit))
    return int(available * 0.6)


def require_disk(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise ConversionError(
            f"Too little disk space: this needs {format_size(needed)}, and {folder} has {format_size(free)} free. "
            "Free some space, or write to another disk."
        )


def library_versions() -> dict[str, str]:
    versions = {"portkit": __version__}
    for name in LIBRARIES:
        try:
            versions[name] = metadata.version(name).partition("+")[0]  # torch appends its build, such as +cpu
        except metadata.PackageNotFoundError:
            continue
    return versions


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
