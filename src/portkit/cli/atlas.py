"""Defines the commands `architectures` and `upstream atlas`."""

import sys
from typing import Annotated, TextIO

import typer

from portkit.atlas import generate, verdicts
from portkit.cli.console import echo, print_json, print_rows, reporting
from portkit.cli.flags import Json, Verbose
from portkit.errors import InputError
from portkit.upstream.atlas import shipped_atlas
from portkit.upstream.tree import clone_root

LEGEND = """
Of these, {}.
Each was tried as tiny configs with random weights: transformers' default one, and then one setting changed at a time.
`portkit inspect MODEL --prove` tries a model's own config."""


def architectures(
    word: Annotated[str, typer.Argument(metavar="[WORD]", help="Only those with this in their name.")] = "",
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List the architectures that llama.cpp converts, and whether the usual config of each is right."""
    matches = [
        each for each in verdicts.architectures() if word.lower() in f"{each.name} {each.model_type or ''}".lower()
    ]
    if not matches:
        raise InputError(f"llama.cpp converts no architecture with {word} in its name. Leave it out to see them all.")
    if as_json:
        print_json(matches)
    else:
        heading = ("architecture", "usual config", "settings with refused values, or the reason")
        print_rows([heading, *((each.name, each.usual_config, each.detail) for each in matches)])
        echo(LEGEND.format(verdicts.tally(matches)), file=sys.stderr)


def atlas(
    model_types: Annotated[list[str] | None, typer.Argument(metavar="[MODEL_TYPE]...", help="[default: all]")] = None,
    write: Annotated[bool, typer.Option("--write", help="Store the result in this clone.")] = False,
    verbose: Verbose = False,
) -> None:
    """Try each setting of each architecture in llama.cpp and transformers, and report what changed."""
    if not (root := clone_root()) and write:
        raise InputError("The atlas is stored only in a clone of portkit. Leave out --write.")
    with reporting(verbose) as reporter:
        before, after = shipped_atlas(), generate.generate_atlas(reporter, model_types or ())
    if root and write:
        generate.write_atlas(after, root)
    print_changes(verdicts.changes(before, after), sys.stdout)


def print_changes(changes: dict[str, str], file: TextIO) -> None:
    echo("\n".join(f"{name}: {change}" for name, change in changes.items()) or "No verdict changed.", file=file)
