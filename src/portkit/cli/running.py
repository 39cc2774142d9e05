"""Defines the command `run`."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import portkit
from portkit.cli.console import echo, print_json, reporting
from portkit.cli.flags import GgufArgument, Json, Verbose, with_flags


@with_flags("runtime")
def run(
    gguf: GgufArgument,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[-- FLAGS]", help="Passed to llama.cpp's program as they are.")
    ] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Answer once, and exit.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Start llama-server on 127.0.0.1.")] = False,
    mmproj: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The projector, if it isn't beside the file and named after it.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Try a GGUF in llama.cpp: chat with it, continue a text, embed one, or start a server."""
    with ExitStack() as progress:

        def start(command: str) -> None:
            progress.close()  # the terminal is now the program's
            echo(f"Running {command}", file=sys.stderr)

        result = portkit.run(
            gguf,
            prompt=prompt,
            serve=serve,
            mmproj=mmproj,
            runtime_args=words,
            on_start=start,
            on_output=(lambda _: None) if as_json else partial(echo, end=""),
            reporter=progress.enter_context(reporting(verbose)),
            **options,
        )
    if as_json:
        print_json(result)
