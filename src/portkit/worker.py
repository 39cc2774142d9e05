"""Runs jobs that need torch in a process of their own.

Upstream keeps state on its classes and patches replace its methods, so every job needs a fresh process. Importing
torch and transformers takes seconds, so a server imports them once and forks for each job.
"""

import atexit
import gc
import importlib
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NoReturn

from portkit.errors import ConversionError, PortkitError, first_line
from portkit.events import Reporter

ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "USE_HUB_KERNELS": "0",
}
KEPT_WARM = ("accelerate", "peft", "portkit.", "torch.", "tqdm.", "transformers.")
Listener = Callable[[str, Any], None]

_idle: list["_Server"] = []
_pool = threading.Lock()
_parent: Connection | None = None


class _Server:
    def __init__(self, tree: Path | None) -> None:
        self.tree = tree
        self.owner = os.getpid()
        self.connection, theirs = Pipe()
        # -P: the working folder may be a checkpoint, whose Python must not be importable.
        command = [sys.executable, "-P", "-c", "from portkit.worker import serve; serve()", str(theirs.fileno())]
        self.process = subprocess.Popen(
            [*command, *([str(tree)] if tree else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | ENVIRONMENT,
            start_new_session=True,
        )
        theirs.close()

    def stop(self) -> None:
        if self.owner == os.getpid() and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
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


def run(job: str, *args: Any, tree: Path | None = None, listen: Listener | None = None, last: bool = False) -> Any:
    """Call the function named `module:function` in a worker that has the llama.cpp at `tree` loaded.

    `last` says that no job will follow, so the server runs this one itself and no second process takes memory.
    """
    last = last or sys.platform != "linux"  # elsewhere, forking after these imports is unsafe
    server, outcome, status = _take(tree), None, None
    try:
        with suppress(EOFError, ConnectionError):
            with suppress(ConnectionError):  # a server that failed to start has already said why
                server.connection.send((job, args, Path.cwd(), dict(os.environ), last))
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
        cause = "was killed, most likely for lack of memory" if status == -signal.SIGKILL else f"died (status {status})"
        raise ConversionError(f"The worker process {cause}. Check the free memory and disk, and run it again.")
    if outcome[0] == "error":
        raise outcome[1]
    return outcome[1]


def send(kind: str, value: Any) -> None:
    """In a job: pass an event to the caller's listener."""
    assert _parent is not None, "not in a worker"
    _parent.send((kind, value))


class Relay(Reporter):
    """In a job: the reporter that reaches the caller."""

    def warn(self, text: str) -> None:
        send("warn", text)

    def log(self, line: str) -> None:
        send("log", line)


def _fail(error: BaseException, what: str) -> None:
    if not isinstance(error, PortkitError):
        error = ConversionError(f"{what}: {type(error).__name__}: {first_line(error)}")
    error.detail = error.detail or traceback.format_exc()
    send("error", error)


def _do(job: str, args: tuple[Any, ...], lifeline: int, imported: IO[str]) -> NoReturn:
    def die_with_caller() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=die_with_caller, daemon=True).start()
    try:
        send("result", pkgutil.resolve_name(job)(*args))
    except BaseException as error:
        _fail(error, "Unexpected failure")
    finally:
        with suppress(OSError):
            print(*(name for name in list(sys.modules) if name.startswith(KEPT_WARM)), file=imported, flush=True)
        os._exit(0)


def _import_for_later(imported: IO[str]) -> None:
    """What one job needed, the next probably will."""
    imported.seek(0)
    for name in imported.read().split():
        with suppress(Exception):
            importlib.import_module(name)
    gc.freeze()


def serve() -> None:
    global _parent
    _parent = Connection(int(sys.argv[1]))
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()  # importing makes no garbage, and collecting during it costs seconds
    try:
        if len(sys.argv) > 2:
            pkgutil.resolve_name("portkit.wrappers.vendor:load")(Path(sys.argv[2]))
        importlib.import_module("transformers.modeling_utils")
    except Exception as error:
        _fail(error, "llama.cpp's converter or a library it needs can't be imported")
        return
    gc.freeze()
    gc.enable()
    with suppress(EOFError):
        while True:
            job, args, folder, environment, last = _parent.recv()
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(environment | ENVIRONMENT)
            with tempfile.TemporaryFile("w+") as imported:
                if last or (child := os.fork()) == 0:
                    _do(job, args, lifeline, imported)
                send("exit", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
                _import_for_later(imported)
