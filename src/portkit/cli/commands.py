"""The commands, and how a failure ends them."""

import os
import sys
import traceback

import typer

from portkit.cli import atlas, console, converting, fitting, porting, releasing, upstream, verifying
from portkit.errors import PortkitError, first_line
from portkit.system.signals import exit_when_asked

SETTINGS = {
    "no_args_is_help": True,
    "add_completion": False,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
}


def application() -> typer.Typer:
    app, inner = typer.Typer(**SETTINGS), typer.Typer(**SETTINGS)  # type: ignore[arg-type]
    app.callback()(console.portkit)
    for command in (converting.convert, converting.convert_lora, converting.inspect, fitting.imatrix):
        app.command()(command)
    app.command()(releasing.release)
    app.command()(verifying.verify)
    app.command()(verifying.diff)
    app.command("list")(porting.list_ports)
    app.command()(upstream.patches)
    app.command()(atlas.architectures)
    for other in (porting.new, porting.lock, porting.reproduce, porting.host, porting.fetch, porting.claim):
        app.command()(other)
    for each in (upstream.status, upstream.sync, upstream.build, upstream.pin, atlas.atlas):
        inner.command()(each)
    app.add_typer(inner, name="upstream", help="Show, obtain, compile or move the pinned llama.cpp.")
    return app


def run() -> None:
    exit_when_asked()
    try:
        try:
            application()(prog_name="portkit")
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # nobody reads any more
        os._exit(1)
    except Exception as error:
        detail = error.detail if isinstance(error, PortkitError) else ""
        if console.state.verbose:
            console.say(detail or traceback.format_exc(), file=sys.stderr)
        if isinstance(error, PortkitError):
            message = str(error)
        elif isinstance(error, OSError):
            message = f"{first_line(error)}. Check the path, its permissions and the free disk space."
        else:
            message = f"Unexpected {type(error).__name__}: {first_line(error)}. Please report it, with --verbose."
        console.error(message)
        sys.exit(error.exit_code if isinstance(error, PortkitError) else 1)
