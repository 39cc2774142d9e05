"""Runs a command, and measures its wall time, the peak memory of all its processes together, and the disk it takes."""

import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from portkit.runtime.build import add_program, build
from portkit.upstream.tree import pin

PORTKIT = [sys.executable, "-m", "portkit"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    disk_bytes: int = 0  # the most by which the watched disk's use grew
    machine_bytes: int = 0  # the most by which the whole machine's memory in use grew
    cpu_seconds: float = 0  # of the whole machine


def memory_in_use() -> int:
    """Count what any process has allocated or mapped, and files held in memory, which are in no process's size."""
    sizes = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return 1024 * sum(int(sizes[name]) for name in ("AnonPages:", "Mapped:", "Shmem:"))


def cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def measure(command: list[object], watched: Path = Path()) -> Cost:
    peak, disk, used, began = 0, 0, shutil.disk_usage(watched).used, time.perf_counter()
    machine, before, busy = 0, memory_in_use(), cpu_seconds()
    with tempfile.TemporaryFile() as log, psutil.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            disk = max(disk, shutil.disk_usage(watched).used - used)
            machine = max(machine, memory_in_use() - before)
            with suppress(psutil.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read().decode(errors="replace")[-2000:])
    return Cost(seconds, peak, disk, machine, cpu_seconds() - busy)


def published(repo: str) -> Path:
    return Path(
        snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    )


def tool(name: str) -> Path:
    return add_program(build(pin()), name)
