"""Python processes that talk to this one over a connection, and end with it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

CAN_FORK = sys.platform == "linux"  # elsewhere, forking after torch's imports is unsafe


def start(code: str, arguments: Sequence[str], env: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run `code` in a process group of its own. It calls `attach` for the other end of the connection."""
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            # -P: the working folder may be a checkpoint, whose Python must not be importable.
            [sys.executable, "-P", "-c", code, str(theirs.fileno()), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=env,
            process_group=0,
        )
    return process, ours


def attach() -> tuple[Connection, int, list[str]]:
    """In the child: its connection, a pipe that closes when the parent dies, and its arguments."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return Connection(int(sys.argv[1])), lifeline, sys.argv[2:]


def kill(process: subprocess.Popen[bytes]) -> None:
    """With its forks."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def fork() -> int:
    """0 in the child, and its id in the parent. Only where CAN_FORK."""
    return os.fork()


def wait(child: int) -> int:
    """A fork's exit status."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
