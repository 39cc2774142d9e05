"""Generates a command's flags from the definitions in `portkit.options`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from portkit.options import FIELDS

Command = TypeVar("Command", bound=Callable[..., None])
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show llama.cpp's log, and tracebacks.")]
ReplaceCard = Annotated[
    bool, typer.Option("--replace-card", help="Replace a card or a Modelfile that isn't as portkit wrote it.")
]
GgufArgument = Annotated[
    str, typer.Argument(metavar="GGUF", help="A file, whoever made it, or one on the hub: owner/repo:Q4_K_M.")
]
HeaderOnly = Annotated[
    bool,
    typer.Option("--header-only", help="Check only the tokens, the template and the settings. It needs no weights."),
]
TargetArgument = Annotated[
    str, typer.Argument(metavar="TARGET", help="A port, or a checkpoint, an adapter or a GGUF, here or on the hub.")
]
AFTER_DASHES = ("upstream_args", "runtime_args")  # a command takes these as the words after `--`
KINDS: dict[Any, Any] = {
    bool: bool,
    tuple[str, ...]: list[str] | None,
    Path | None: Path | None,
    float | None: float | None,
    int | None: int | None,
}


def _parameter(name: str) -> inspect.Parameter:
    field = FIELDS[name]
    doc, flags = field.metadata["doc"], field.metadata["flags"] or [f"--{name.replace('_', '-')}"]
    if field.default is True and not field.metadata["flags"]:  # so the flag turns it off
        doc, flags = f"Don't {doc[0].lower()}{doc[1:].removesuffix(' too.')}.", [f" /--no-{flags[0][2:]}"]
    option = typer.Option(
        *flags, metavar=field.metadata["metavar"], help=doc, hidden=name == "wrapper", show_default=False
    )
    annotation, default = (
        Annotated[KINDS.get(field.type, str | None), option],
        None if field.default == () else field.default,
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(*options: str | Callable[..., Any]) -> Callable[[Command], Command]:
    """Add flags to a command that takes `**options`: one per named option, or per option of a given public function.

    An option that the command declares itself is skipped.
    """
    names = [name for each in options for name in ([each] if isinstance(each, str) else vars(each)["option_names"])]

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        taken = {*AFTER_DASHES, *(each.name for each in own)}
        last = [each.replace(kind=each.KEYWORD_ONLY) for each in own if each.name in ("as_json", "verbose")]
        parameters = [*own[: len(own) - len(last)], *(_parameter(name) for name in names if name not in taken), *last]
        vars(command)["__signature__"] = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate
