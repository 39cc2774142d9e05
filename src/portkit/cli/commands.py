"""Registers the commands, and turns an exception into an error message and an exit code."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

from portkit.cli import (
    atlas,
    console,
    converting,
    fitting,
    inspecting,
    porting,
    releasing,
    running,
    upstream,
    verifying,
)
from portkit.errors import PortkitError, first_line
from portkit.system import worker
from portkit.system.signals import exit_when_asked

SETTINGS: dict[str, Any] = {
    "no_args_is_help": True,
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}
# Grouped by --help heading: each command's name, its function, and an example of its arguments.
COMMANDS: dict[str, list[tuple[str, Callable[..., None], str]]] = {
    "Everyday commands": [
        ("inspect", inspecting.inspect, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("convert", converting.convert, "./my-model --outtype q4_k_m"),
        ("run", running.run, "my-model-Q4_K_M.gguf --prompt 'Why is the sky blue?'"),
        ("convert-lora", converting.convert_lora, "./my-adapter --base ./my-model"),
        ("imatrix", fitting.imatrix, "./my-model --calibration chats.jsonl"),
        ("release", releasing.release, "./my-model --types q8_0,q4_k_m --outdir my-model-GGUF"),
        ("verify", verifying.verify, "my-model-Q4_K_M.gguf --source ./my-model"),
        ("repair", verifying.repair, "theirs.gguf --source owner/model --outfile mended.gguf"),
        ("diff", verifying.diff, "ours.gguf theirs.gguf"),
        ("architectures", atlas.architectures, "qwen"),
    ],
    "For porting a model": [
        ("list", porting.list_ports, ""),
        ("patches", upstream.patches, ""),
        ("new", porting.new, "./distilgpt2 --source distilbert/distilgpt2"),
        ("lock", porting.lock, "./distilgpt2"),
        ("reproduce", porting.reproduce, "gpt2"),
        ("host", porting.host, "./distilgpt2 --repo me/distilgpt2-GGUF --upload"),
        ("fetch", porting.fetch, "./distilgpt2"),
        ("claim", porting.claim, "gpt2"),
    ],
}
UPSTREAM_COMMANDS: list[tuple[str, Callable[..., None], str]] = [
    ("status", upstream.status, ""),
    ("sync", upstream.sync, ""),
    ("build", upstream.build, "--device CUDA0"),
    ("pin", upstream.pin, "COMMIT --dry-run"),
    ("atlas", atlas.atlas, "llama qwen3"),
]


class _Group(TyperGroup):
    """Lists its commands under headings, each with the whole first line of its help."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        headings = {name: heading for heading, commands in COMMANDS.items() for name, _, _ in commands}
        rows: dict[str, list[tuple[str, str]]] = {}
        for name, command in self.commands.items():
            heading = headings.get(name, "For porting a model") if ctx.parent is None else "Commands"
            rows.setdefault(heading, []).append((name, (command.help or "").partition("\n")[0]))
        for heading, listed in rows.items():
            with formatter.section(heading):
                formatter.write_dl(listed)


def application() -> typer.Typer:
    app, inner = typer.Typer(cls=_Group, **SETTINGS), typer.Typer(cls=_Group, **SETTINGS)
    app.callback(epilog="`portkit COMMAND --help` shows a command's options and an example.")(console.main_options)
    for group, start, commands in [
        *((app, "portkit", each) for each in COMMANDS.values()),
        (inner, "portkit upstream", UPSTREAM_COMMANDS),
    ]:
        for name, command, example in commands:
            group.command(name, epilog=f"\b\nExample:\n  {start} {name} {example}".rstrip())(command)
    app.add_typer(inner, name="upstream", help="Show, obtain, compile or move the pinned llama.cpp.")
    return app


def run() -> None:
    exit_when_asked()
    worker.set_single_use()
    try:
        try:
            application()(prog_name="portkit")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader has closed the pipe
        os._exit(1)
    except Exception as error:
        detail = error.detail if isinstance(error, PortkitError) else ""
        if console.state.verbose:
            console.echo(detail or traceback.format_exc(), file=sys.stderr)
        if isinstance(error, PortkitError):
            message = str(error)
        elif isinstance(error, OSError):
            message = f"{first_line(error)}. Check the path, its permissions and the free disk space."
        else:
            message = f"Unexpected {type(error).__name__}: {first_line(error)}. Please report it, with --verbose."
        console.error(message)
        sys.exit(error.exit_code if isinstance(error, PortkitError) else 1)
