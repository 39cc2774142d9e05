"""Starts and stops child Python processes, which talk to this one over a pipe and exit when it does."""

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
    """Run `code` in a new process group, and return the process and a connection. `code` calls `attach` for its end."""
    parent_end, child_end = connection.Pipe()
    options: dict[str, Any]
    if sys.platform == "win32":
        os.set_handle_inheritable(child_end.fileno(), True)
        handles = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [child_end.fileno()]})
        options = {"startupinfo": handles, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    else:
        options = {"pass_fds": [child_end.fileno()], "process_group": 0}
    with child_end:
        process = subprocess.Popen(
            # -P: the working folder may be a checkpoint, whose Python must not be importable.
            [sys.executable, "-P", "-c", code, str(child_end.fileno()), *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=env,
            **options,
        )
    kill_on_parent_exit(process)
    return process, parent_end


def kill_on_parent_exit(process: subprocess.Popen[Any]) -> None:
    if sys.platform == "win32":
        windows.end_with_us(int(vars(process)["_handle"]))


def attach() -> tuple[Any, int, list[str]]:
    """Return a child's connection, a pipe that closes when its parent dies, and its arguments. The child calls this."""
    parent_alive_fd = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection_class = getattr(connection, "PipeConnection", connection.Connection)
    return connection_class(int(sys.argv[1])), parent_alive_fd, sys.argv[2:]


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and all the processes that it started."""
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
    """Fork, and return 0 in the child and the child's pid in the parent. Call it only if CAN_FORK."""
    return os.fork()


def wait(child: int) -> int:
    """Wait for a forked child, and return its exit status."""
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
