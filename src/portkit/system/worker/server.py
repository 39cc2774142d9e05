"""Implements the worker process: the server loop, and the functions that a running job can call."""

import gc
import importlib
import os
import pkgutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NoReturn

from portkit.errors import ConversionError, DiskFull, Killed, PortkitError, first_line, raise_if_disk_full
from portkit.events import Reporter
from portkit.system import children
from portkit.system.bytecode import bytecode_in_cache, libraries_are_compiled
from portkit.system.machine import THREADS, cores
from portkit.system.signals import KILLED
from portkit.system.worker import remote_code

ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "USE_HUB_KERNELS": "0",
}
LIGHT = ("numpy", "huggingface_hub.hf_api", "jinja2", "regex", "sentencepiece", "tokenizers", "yaml")
KEPT_WARM = ("accelerate", "peft", "portkit.", "torch.", "tqdm.", "transformers.")

_parent: Connection | None = None
_sending = threading.RLock()
_job: tuple[int, IO[str]]  # in a job: the pipe that closes when the caller dies, and the file that lists its imports


def died(status: int) -> ConversionError:
    if status in KILLED:
        return Killed("The worker process")
    return ConversionError(
        f"The worker process died (status {status}). Check the free memory and disk, and run it again."
    )


def send(kind: str, value: Any) -> None:
    """Send an event from a running job to the caller's listener."""
    assert _parent is not None, "not in a worker"
    with _sending:
        _parent.send((kind, value))


@contextmanager
def run_in_parallel(check: Callable[[], None]) -> Iterator[None]:
    """Run `check` in a fork of the current job while the block runs, and wait for it afterwards.

    If it raises, the job ends at once with that error, whatever the block has done or raised.
    """
    global _parent
    if not children.CAN_FORK:
        check()
        yield
        return
    parent_end, child_end = Pipe(duplex=False)
    if (child := children.fork()) == 0:
        _parent = child_end
        parent_end.close()
        _run_job(check)
    child_end.close()
    (thread := threading.Thread(target=_relay, args=(parent_end, child))).start()
    try:
        yield
    finally:
        thread.join()


def _relay(connection: Connection, child: int) -> None:
    """Forward a fork's events to the caller. If the fork doesn't return a result, end this process too."""
    kind, value = "", None
    try:
        with suppress(EOFError), connection:
            while (event := connection.recv())[0] not in ("result", "error"):
                send(*event)
            kind, value = event
        status = children.wait(child)
        if kind != "result":
            _sending.acquire()  # never released: nothing may follow the error
            send("error", value or died(status))
    finally:
        if kind != "result":
            _exit_job()


class Relay(Reporter):
    """The reporter that a job uses to send its warnings and logs to the caller."""

    def warn(self, text: str) -> None:
        send("warn", text)

    def log(self, line: str) -> None:
        send("log", line)


def _send_error(error: BaseException, what: str) -> None:
    try:
        raise_if_disk_full(error, "The worker process")
    except DiskFull as full:
        error = full
    if not isinstance(error, PortkitError):
        error = ConversionError(f"{what}: {type(error).__name__}: {first_line(error)}")
    error.detail = error.detail or traceback.format_exc()
    send("error", error)


def _run_job(job: Callable[[], Any]) -> NoReturn:
    def die_with_caller() -> None:
        os.read(_job[0], 1)
        os._exit(1)

    threading.Thread(target=die_with_caller, daemon=True).start()
    try:
        send("result", job())
    except BaseException as error:
        _send_error(error, "Unexpected failure")
    finally:
        _exit_job()


def _exit_job() -> NoReturn:
    with suppress(OSError):
        _job[1].writelines(f"{name}\n" for name in list(sys.modules) if name.startswith(KEPT_WARM))
        _job[1].flush()
    os._exit(0)


def _preload_imports(imported: IO[str]) -> None:
    """Import into the server the modules that the last job used, since the next job will probably need them."""
    imported.seek(0)
    for name in imported.read().split():
        with suppress(Exception):
            importlib.import_module(name)
    with suppress(Exception):  # transformers 5 compiles its renaming rules on first use: a third of a small job
        sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("llama")
    gc.freeze()


def serve() -> None:
    with nullcontext() if libraries_are_compiled() else bytecode_in_cache():
        _serve()


def _serve() -> None:
    global _parent, _job
    _parent, caller_alive_fd, trees = children.attach()
    gc.disable()  # importing makes no garbage, and collecting during it costs seconds
    for library in LIGHT:  # import these while the caller may still be reading the checkpoint
        with suppress(Exception):
            importlib.import_module(library)
    request = _parent.recv()
    last = request[-1]
    try:
        for tree in trees:
            pkgutil.resolve_name("portkit.wrappers.vendor:load")(Path(tree))
        for library in ("torch", "transformers") if last else ("transformers.modeling_utils",):
            importlib.import_module(library)
        remote_code.guard()
    except Exception as error:
        _send_error(error, "llama.cpp's converter or a library it needs can't be imported")
        return
    gc.freeze()
    gc.enable()
    with suppress(EOFError):
        while True:
            job, args, kwargs, folder, environment, mask, remote_code.allowed, last = request
            os.chdir(folder)
            os.umask(mask)
            os.environ.clear()
            os.environ.update(environment | ENVIRONMENT)
            if THREADS in os.environ:
                sys.modules["torch"].set_num_threads(cores())
            with tempfile.TemporaryFile("w+") as imported:
                _job = (caller_alive_fd, imported)
                if last or (child := children.fork()) == 0:
                    _run_job(lambda: pkgutil.resolve_name(job)(*args, **kwargs))  # noqa: B023
                send("exit", children.wait(child))
                _preload_imports(imported)
            request = _parent.recv()
