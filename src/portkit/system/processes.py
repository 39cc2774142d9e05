"""Runs llama.cpp's programs and its build."""

import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

HOLD_SECONDS = 20


def stream(
    command: Sequence[str | Path],
    show: Callable[[str], None],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdout: Path | None = None,
    hold_until: str | None = None,
) -> tuple[int, str]:
    """The exit status and the log, passing each line to `show` as it comes. `stdout` takes that stream apart.

    With `hold_until`, standard input stays open until the log has that text, so a program that reads it can't exit,
    and lose the rest of its log, before then.
    """
    # llama.cpp reads any of its flags from LLAMA_ARG_* too, and a stray one would change results unseen.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    lines = []
    with (
        (stdout or Path(os.devnull)).open("wb") as apart,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=apart if stdout else subprocess.PIPE,
            stderr=subprocess.PIPE if stdout else subprocess.STDOUT,
            cwd=cwd,
            env=inherited | dict(env or {}),
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        assert process.stdin
        release = threading.Timer(HOLD_SECONDS if hold_until else 0, process.stdin.close)
        release.start()
        try:
            for line in process.stdout or process.stderr or ():
                lines.append(line)
                if hold_until and hold_until in line:
                    process.stdin.close()
                show(line.rstrip("\n"))
        except BaseException:
            process.terminate()
            raise
        finally:
            release.cancel()
    return process.returncode, "".join(lines)
