"""Prints results to stdout, and progress and warnings to stderr."""

import dataclasses
import json
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, TextIO

import typer
from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

import portkit
from portkit.checks import Check
from portkit.cli.flags import Verbose
from portkit.errors import format_size
from portkit.events import Reporter

NOTHING_WRITTEN = "Nothing was written."
SECONDS_BETWEEN_LINES = 10
CONTROL = re.compile("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f\u202a-\u202e\u2066-\u2069]")
state = SimpleNamespace(verbose=False, error_note="")


def escape_controls(text: str) -> str:
    """Escape control characters, since text from a checkpoint may contain terminal escape sequences."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def echo(*texts: object, file: TextIO | None = None, end: str = "\n") -> None:
    print(*(escape_controls(str(text)) for text in texts), file=file, end=end, flush=True)


def _version(wanted: bool) -> None:
    if wanted:
        echo(f"portkit {portkit.__version__}")
        raise typer.Exit


def main_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Convert Hugging Face checkpoints to GGUF: right, proven right, and the same every time."""
    state.verbose, state.error_note = verbose, ""


class _Terminal(Reporter):
    """A reporter that redraws one progress line on a terminal, and prints occasional plain lines to a log."""

    def __init__(self, bar: Progress | None) -> None:
        self.bar, self.text, self.began, self.printed, self.finished = bar, "", 0.0, 0.0, False
        self.task = bar.add_task("", total=None, pace="") if bar else None

    def _begin(self, text: str) -> None:
        self.text, self.began, self.printed, self.finished = text, time.monotonic(), time.monotonic(), False
        if self.bar and self.task is not None:
            self.bar.remove_task(self.task)
            self.task = self.bar.add_task(escape_controls(text), total=None, pace="")

    def _print(self, line: str) -> None:
        if self.bar:
            self.bar.console.print(escape_controls(line), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            echo(line, file=sys.stderr)

    @contextmanager
    def heartbeat(self) -> Iterator["_Terminal"]:
        """Periodically log the elapsed time of a step that reports no progress."""
        stop = threading.Event()

        def tick() -> None:
            while not stop.wait(SECONDS_BETWEEN_LINES):
                if self.text and (now := time.monotonic()) - self.printed > 3 * SECONDS_BETWEEN_LINES:
                    self.printed, elapsed = now, round(now - self.began)
                    self._print(f"{self.text}: {elapsed // 60}:{elapsed % 60:02} elapsed")

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield self
        finally:
            stop.set()

    def step(self, text: str) -> None:
        self._begin(text)
        if not self.bar:
            self._print(text)

    def progress(self, text: str, done: int, total: int, unit: str = "bytes") -> None:
        if text != self.text:
            self._begin(text)
        now = time.monotonic()
        rate = done / max(now - self.began, 1e-3)
        eta = round((total - done) / rate) if rate else 0
        amount = (
            f"{format_size(done)} of {format_size(total)}, {format_size(rate)}/s"
            if unit == "bytes"
            else f"{done} of {total} {unit}"
        )
        pace = f"{amount}, {eta // 60}:{eta % 60:02} left" if done else ""
        if self.bar and self.task is not None:
            self.bar.update(self.task, completed=done, total=total, pace=pace)
        elif not self.finished and (done >= total or now - self.printed > SECONDS_BETWEEN_LINES):
            self.printed, self.finished = now, done >= total
            self._print(f"{text}: {done / max(total, 1):.0%}, {pace}")

    def warn(self, text: str) -> None:
        self._print(f"warning: {text}")

    def log(self, line: str) -> None:
        if state.verbose:
            self._print(line)


def _forward_log(reporter: Reporter) -> Reporter:
    """Forward portkit's log to the reporter. Hub retries log their waits, because their callers have no reporter."""
    handler, log = logging.Handler(), logging.getLogger("portkit")
    vars(handler)["emit"] = lambda record: reporter.step(record.getMessage())
    log.handlers = [handler]
    log.setLevel(logging.INFO)
    return reporter


@contextmanager
def reporting(verbose: bool, error_note: str = "") -> Iterator[Reporter]:
    """Yield a reporter that prints to stderr. `error_note` is appended to the message of any error in the block."""
    state.verbose, state.error_note = state.verbose or verbose, error_note
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
    from huggingface_hub.utils import logging as hub_logging

    if os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS") is None:  # its bars would garble ours
        disable_progress_bars()
    if not state.verbose:
        hub_logging.set_verbosity(logging.ERROR)
    try:
        if sys.stderr.isatty():
            columns = (
                SpinnerColumn(),
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TimeElapsedColumn(),
                TextColumn("{task.fields[pace]}"),
            )
            with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
                yield _forward_log(_Terminal(bar))
        else:
            with _Terminal(None).heartbeat() as terminal:
                yield _forward_log(terminal)
    except KeyboardInterrupt:
        error("Interrupted.")
        raise typer.Exit(130) from None
    state.error_note = ""


def error(message: str) -> None:
    echo(f"error: {message}" + (f"\n{state.error_note}" if state.error_note else ""), file=sys.stderr)


def print_json(value: Any, **more: Any) -> None:
    echo(json.dumps(more | _to_json(value) if more else _to_json(value), indent=2))


def _to_json(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, dict) and value and all(isinstance(each, Check) for each in value.values()):
        return {name: check.stored() for name, check in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: _to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json(item) for item in value]
    if isinstance(value, float) and value - value != 0:  # JSON has no NaN or Inf
        return str(value)
    return str(value) if isinstance(value, Path) else value


def print_rows(rows: Iterable[Sequence[str]], file: TextIO | None = None) -> None:
    """Print aligned columns, never truncated or wrapped, so that hashes and names can be copied."""
    rows = [[escape_controls(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), file=file)
