"""Python processes that talk to this one over a connection, and end with it."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import connection
from typing import Any

if sys.platform == "win32":
    from portkit.system import windows

CAN_FORK = sys.platform == "linux"  # elsewhere, forking after torch's imports is unsafe


def start(code: str, arguments: Sequence[str], env: Mapping[str, str]) -> tuple[subprocess.Popen[bytes], Any]:
    """Run `code` in a process group of its own. It calls `attach` for the other end of the connection."""
    ours, theirs = connection.Pipe()
    options: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(theirs.fileno(), True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]})
        options = {"startupinfo": handles, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        options = {"pass_fds": [theirs.fileno()], "process_group": 0}
    with theirs:
        process = subprocess.Popen(
            # -P: the working folder may be a checkpoint, whose Python must not be importable.
            [sys.executable, "-P", "-c", code, str(theirs.fileno()), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=env,
            **options,
        )
    adopt(process)
    return process, ours


def adopt(process: subprocess.Popen[Any]) -> None:
    if sys.platform == "win32":
        windows.end_with_us(int(vars(process)["_handle"]))


def attach() -> tuple[Any, int, list[str]]:
    """In the child: its connection, a pipe that closes when the parent dies, and its arguments."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    kind = getattr(connection, "PipeConnection", connection.Connection)
    return kind(int(sys.argv[1])), lifeline, sys.argv[2:]


def kill(process: subprocess.Popen[bytes]) -> None:
    """With whatever it has started."""
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error):
            for each in psutil.Process(process.pid).children(recursive=True):
                each.kill()
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has only zombies
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def fork() -> int:
    """0 in the child, and its id in the parent. Only where CAN_FORK."""
    return os.fork()


def wait(child: int) -> int:
    """A fork's exit status."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
