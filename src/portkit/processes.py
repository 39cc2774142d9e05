"""Runs llama.cpp's programs and its build."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path


def stream(
    command: Sequence[str | Path],
    show: Callable[[str], None],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdout: Path | None = None,
) -> tuple[int, str]:
    """The exit status and the log, passing each line to `show` as it comes. `stdout` takes that stream apart."""
    # llama.cpp reads any of its flags from LLAMA_ARG_* too, and a stray one would change results unseen.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    lines = []
    with (
        (stdout or Path(os.devnull)).open("wb") as apart,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=apart if stdout else subprocess.PIPE,
            stderr=subprocess.PIPE if stdout else subprocess.STDOUT,
            cwd=cwd,
            env=inherited | dict(env or {}),
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        try:
            for line in process.stdout or process.stderr or ():
                lines.append(line)
                show(line.rstrip("\n"))
        except BaseException:
            process.terminate()
            raise
    return process.returncode, "".join(lines)
