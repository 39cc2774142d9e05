"""Runs jobs that need torch in a process of their own.

Upstream keeps state on its classes and patches replace its methods, so every job needs a fresh process. Importing
torch and transformers takes seconds, so a server imports them once and forks for each job.
"""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from portkit.system import children
from portkit.system.files import umask
from portkit.worker.inside import ENVIRONMENT, died

Listener = Callable[[str, Any], None]

_idle: list["_Server"] = []
_pool = threading.Lock()


class _Server:
    def __init__(self, tree: Path | None) -> None:
        self.tree = tree
        self.owner = os.getpid()
        code, arguments = "from portkit.worker.inside import serve; serve()", [str(tree)] if tree else []
        self.process, self.connection = children.start(code, arguments, os.environ | ENVIRONMENT)

    def stop(self) -> None:
        if self.owner == os.getpid() and self.process.poll() is None:
            children.kill(self.process)
        if self.process.stdin:
            self.process.stdin.close()
        self.connection.close()


@atexit.register
def stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


def _take(tree: Path | None) -> _Server:
    with _pool:
        for server in _idle:
            if tree in (None, server.tree) and server.owner == os.getpid() and server.process.poll() is None:
                _idle.remove(server)
                return server
    return _Server(tree)


def prepare(tree: Path) -> None:
    """Have a server start while the caller reads. It loads neither torch nor the tree before its first job."""
    _idle.append(_take(tree))


def run(
    job: str,
    *args: Any,
    tree: Path | None = None,
    listen: Listener | None = None,
    last: bool = False,
    trust: bool = False,
) -> Any:
    """Call the function named `module:function` in a worker that has the llama.cpp at `tree` loaded.

    `last` says that no job will follow, so the server runs this one itself and no second process takes memory.
    Only with `trust` can the job load a checkpoint's own Python.
    """
    last = last or not children.CAN_FORK
    server, outcome, status = _take(tree), None, None
    try:
        with suppress(EOFError, ConnectionError):
            with suppress(ConnectionError):  # a server that failed to start has already said why
                server.connection.send((job, args, Path.cwd(), dict(os.environ), umask(), trust, last))
            while status is None:
                kind, value = server.connection.recv()
                if kind == "exit":
                    status = value
                elif kind in ("result", "error"):
                    outcome = (kind, value)
                elif listen:
                    listen(kind, value)
    except BaseException:
        server.stop()
        raise
    if status is None:
        status = server.process.wait()
        server.stop()
    else:
        _idle.append(server)
    if outcome is None:
        raise died(status)
    if outcome[0] == "error":
        raise outcome[1]
    return outcome[1]
