"""Runs jobs that need torch in a process of their own.

llama.cpp's converter keeps state on its classes and patches replace its methods, so every job needs a fresh process.
Importing torch and transformers takes seconds, so a server imports them once and forks for each job.

multiprocessing's fork server won't do: there is only one per process, whereas we need one for each llama.cpp
commit, and it imports the user's main script again.
"""

import atexit
import os
import pkgutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

from portkit.system import children
from portkit.system.files import umask
from portkit.system.worker.server import ENVIRONMENT, died

Listener = Callable[[str, Any], None]

P = ParamSpec("P")
T = TypeVar("T")

_single_use = False
_idle: list["_Server"] = []
_idle_lock = threading.Lock()


class _Server:
    def __init__(self, tree: Path | None) -> None:
        self.tree = tree
        self.owner = os.getpid()
        code, arguments = "from portkit.system.worker.server import serve; serve()", [str(tree)] if tree else []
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


def _acquire_server(tree: Path | None) -> _Server:
    with _idle_lock:
        for server in _idle:
            if tree in (None, server.tree) and server.owner == os.getpid() and server.process.poll() is None:
                _idle.remove(server)
                return server
    return _Server(tree)


def prepare(tree: Path) -> None:
    """Start a server early, while the caller reads the checkpoint. It loads torch and the tree at its first job."""
    if any(tree.glob("*.py")):  # or it has yet to be fetched, and a job that needs no tree may come first
        _idle.append(_acquire_server(tree))


def set_single_use() -> None:
    """Declare that this process runs one command and ends, so that no server needs to outlive its last job."""
    global _single_use
    _single_use = True


@dataclass(frozen=True)
class _Unimported:
    name: str

    def __getattr__(self, function: str) -> SimpleNamespace:
        return SimpleNamespace(__module__=self.name, __qualname__=function)


def module(name: str) -> Any:
    """Return a stand-in for a module that imports torch. Its functions can only be passed to `Worker.run`.

    Import the module itself under TYPE_CHECKING, so that mypy checks the arguments and the results.
    """
    return _Unimported(name)


@dataclass(frozen=True)
class _Bound:
    name: str
    args: tuple[Any, ...]

    def __call__(self, *more: Any) -> Any:
        return pkgutil.resolve_name(self.name)(*self.args, *more)


def bound(function: Callable[..., T], *args: Any) -> Callable[..., T]:
    """Return `partial(function, *args)` for a function of a `module`, to be called in a worker."""
    return _Bound(f"{function.__module__}:{function.__qualname__}", args)


@dataclass(frozen=True)
class Worker:
    """Runs functions in a worker process."""

    tree: Path | None = None  # the llama.cpp whose converter the worker has loaded
    trust: bool = False  # whether a job may load a checkpoint's own Python
    listen: Listener | None = None  # gets the events that a job sends
    last: bool = False  # no job is expected after this one

    def run(self, job: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        # The server runs a command's last job itself, so that no second process takes memory.
        last = (self.last and _single_use) or not children.CAN_FORK
        call = (f"{job.__module__}:{job.__qualname__}", args, kwargs)
        return cast(T, _submit(call, self.tree, self.listen, self.trust, last))


def _submit(call: tuple[Any, ...], tree: Path | None, listen: Listener | None, trust: bool, last: bool) -> Any:
    server, outcome, status = _acquire_server(tree), None, None
    try:
        with suppress(EOFError, ConnectionError):
            with suppress(ConnectionError):  # a server that failed to start has already sent its error
                server.connection.send((*call, Path.cwd(), dict(os.environ), umask(), trust, last))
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
