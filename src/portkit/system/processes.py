"""Runs llama.cpp's programs and its build as subprocesses, and streams their logs."""

import codecs
import os
import re
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from portkit.errors import DiskFull, Killed, mentions_full_disk
from portkit.system.children import kill_on_parent_exit
from portkit.system.machine import THREADS, cores
from portkit.system.signals import FILE_TOO_LARGE, KILLED
from portkit.system.toolchain import WINDOWS

HOLD_SECONDS = 20


def executable(name: str) -> str:
    """Return a program's file name, with .exe on Windows."""
    return name.removesuffix(".exe") + ".exe" * WINDOWS


def shell_join(*words: object) -> str:
    """Quote and join words into a command that the user can paste into a shell."""
    texts = list(map(str, words))
    if WINDOWS:  # where a file name can't contain a double quote
        return " ".join(text if re.fullmatch(r"[\w./:\\=+-]+", text) else f'"{text}"' for text in texts)
    return shlex.join(texts)


def _read_lines(log: IO[str] | None, records: str | None) -> Iterator[str]:
    assert log
    if not records:
        yield from log
        return
    line = ""
    for character in iter(partial(log.read, 1), ""):
        if (line := line + character).endswith("\n") or (
            not character.isalnum() and re.search(records or "", line[-40:])
        ):
            yield line
            line = ""
    yield from filter(None, [line])


def _send(descriptor: int, data: Any) -> None:
    view = memoryview(data).cast("B")
    with suppress(OSError):  # the program has ended, and its status will say why
        while view:
            view = view[os.write(descriptor, view) :]


def _environment() -> dict[str, str]:
    # llama.cpp reads any of its flags from LLAMA_ARG_* too, and a stray one would silently change results.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    return inherited | ({"LLAMA_ARG_THREADS": str(cores())} if THREADS in os.environ else {})


@contextmanager
def _started(command: Sequence[str], cwd: Path | None, **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen(command, cwd=cwd, env=_environment(), **streams) as process:
        kill_on_parent_exit(process)
        try:
            yield process
        except BaseException:
            process.terminate()
            raise


def hand_over(command: Sequence[str], cwd: Path | None) -> int:
    """Run a program on this process's terminal, and return its exit status. Ctrl-C is the program's to handle."""
    with _started(command, cwd) as process:
        while process.returncode is None:
            with suppress(KeyboardInterrupt):
                process.wait()
    return process.returncode


def capture(command: Sequence[str], cwd: Path | None, show: Callable[[str], None]) -> tuple[int, str, str]:
    """Run a program, pass its output to `show` as it arrives, and return its exit status, its output and its log."""
    with tempfile.TemporaryFile() as log:
        with _started(command, cwd, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout
            pieces = []
            for text in codecs.iterdecode(
                iter(partial(os.read, process.stdout.fileno(), 2**16), b""), "utf-8", "replace"
            ):
                pieces.append(text)
                show(text)
        log.seek(0)
        return process.returncode, "".join(pieces), log.read().decode(errors="replace")


def stream(
    command: Sequence[str | Path],
    show: Callable[[str], None],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdout: Path | None = None,
    hold_until: str | None = None,
    records: str | None = None,
    reply: Callable[[str, Callable[[Any], None]], bool] | None = None,
    seconds: float | None = None,
) -> tuple[int, str]:
    """Run a command, pass each line of its log to `show` as it arrives, and return the exit status and the log.

    With `stdout`, standard output goes to that file, and the log has only standard error.
    With `hold_until`, standard input stays open until the log has that text, so that a program that reads it can't exit
    early and lose the rest of its log. `records` is a regex that ends a line even where there is no newline.
    `reply` gets each line and a function that writes to standard input. A line that it returns True for is not logged.
    After `seconds`, the program is ended.
    """
    lines = []
    with (
        (stdout or Path(os.devnull)).open("wb") as stdout_file,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=stdout_file if stdout else subprocess.PIPE,
            stderr=subprocess.PIPE if stdout else subprocess.STDOUT,
            cwd=cwd,
            env=_environment() | dict(env or {}),
            encoding="utf-8",
            errors="replace",
        ) as process,
    ):
        assert process.stdin
        kill_on_parent_exit(process)
        stdin_timer = threading.Timer(HOLD_SECONDS if hold_until else 0, process.stdin.close)
        deadline = threading.Timer(seconds or 0, process.terminate)
        for timer in [stdin_timer] * (not reply) + [deadline] * bool(seconds):
            timer.start()
        try:
            for line in _read_lines(process.stdout or process.stderr, records):
                if reply and reply(line, partial(_send, process.stdin.fileno())):
                    continue
                lines.append(line)
                if hold_until and hold_until in line:
                    process.stdin.close()
                show(line.rstrip("\n"))
        except BaseException:
            process.terminate()
            raise
        finally:
            stdin_timer.cancel()
            deadline.cancel()
    code, log, what = process.returncode, "".join(lines), f"llama.cpp's runtime ({Path(command[0]).name})"
    if code in KILLED:
        raise Killed(what, log)
    if code == FILE_TOO_LARGE or (code and mentions_full_disk(log)):
        raise DiskFull(what, log)
    return code, log
