"""Defines the commands `verify`, `repair` and `diff`, and prints a verification report."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import portkit
from portkit.checks import FAILED, LIMITED, NOT_RUN
from portkit.cli.console import NOTHING_WRITTEN, echo, print_json, print_rows, reporting
from portkit.cli.flags import GgufArgument, HeaderOnly, Json, Verbose, with_flags
from portkit.gguf_file import diff as diffing
from portkit.verification.report import MINIATURE, Report

WORST = 20
UNPROVEN = "UNPROVEN: because of --no-verify, nothing was compared with the source, so the output is unproven."


@with_flags(portkit.verify)
def verify(
    gguf: GgufArgument,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- RUNTIME_FLAGS]", help="llama-perplexity's flags, for the runtime."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--source",
            metavar="SOURCE",
            help="The source's folder or hub id. The default is the one that the file states.",
        ),
    ] = None,
    port: Annotated[
        str | None, typer.Option("--port", metavar="PORT", help="Use this port's oracle; needs no weights.")
    ] = None,
    lora: Annotated[Path | None, typer.Option(metavar="FILE", help="A GGUF adapter to run on top of the file.")] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="DIR", help="The PEFT adapter that --lora, or a merged file, came from.")
    ] = None,
    mmproj: Annotated[Path | None, typer.Option(metavar="FILE", help="The model's projector, to prove too.")] = None,
    header_only: HeaderOnly = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Check that a GGUF is the same model as its source, or as a port's oracle. Exits 1 unless it is proven."""
    with reporting(verbose) as reporter:
        files: dict[str, Any] = dict(source=source, port=port, lora=lora, adapter=adapter, mmproj=mmproj)
        report = portkit.verify(
            gguf, runtime_args=words, header_only=header_only, reporter=reporter, **files, **options
        )
    if as_json:
        print_json(report, passed=report.passed, complete=report.complete)
    else:
        print_report(report)
        echo(verdict(report))
    if not report.passed:
        raise typer.Exit(1)


def print_report(report: Report) -> None:
    echo(f"{report.file} ({report.file_type}) on {report.device}, against {report.reference}\n")
    print_rows(
        [
            ("check", "result", "threshold", "figure"),
            *((c.name, c.status, c.threshold, c.figure) for c in report.checks),
        ]
    )
    echo()
    for check in report.checks:
        if check.detail:
            echo(f"{check.name}: {check.detail}")


def verdict(report: Report) -> str:
    def checks_with(status: str) -> str:
        return ", ".join(check.name for check in report.checks if check.status == status)

    if checks_with(FAILED):
        return f"FAILED: {checks_with(FAILED)}. {report.advice}".rstrip()
    if not report.passed:
        return f"NOT PROVEN: nothing failed, but these did not run: {checks_with(NOT_RUN)}."
    if report.header_only:
        return f"PASSED {report.caveat}."
    remarks = [report.caveat] * bool(report.caveat)
    remarks += ["on a miniature, since the base's weights weren't run"] * (report.reference == MINIATURE)
    remarks += [f"within llama.cpp's own limits on {checks_with(LIMITED)}"] * bool(checks_with(LIMITED))
    remarks += [f"without these checks: {checks_with(NOT_RUN)}"] * (not report.complete)
    return ", ".join(["PASSED", *remarks]) + "."


@with_flags(portkit.repair)
def repair(
    gguf: GgufArgument,
    source: Annotated[str, typer.Option("--source", metavar="SOURCE", help="The source model's folder or hub id.")],
    outfile: Annotated[
        str,
        typer.Option("--outfile", "-o", metavar="PATH", help="A folder to write into, or a file to write or replace."),
    ],
    header_only: HeaderOnly = False,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Write a copy of a GGUF with its source's tokenizer, chat template and settings, and its own tensors."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        result = portkit.repair(
            gguf, source=source, outfile=outfile, header_only=header_only, reporter=reporter, **options
        )
    if as_json:
        print_json(result)
        return
    print_report(result.report)
    echo()
    changes = [("changed", f"{key}: {text}") for key, text in result.changes.items()]
    print_rows(
        [
            *(changes or [("changed", "nothing: its metadata was right")]),
            *(("wrote", str(path)) for path in result.files),
        ]
    )
    echo(f"\n{verdict(result.report)}")


def diff(
    first: Annotated[Path, typer.Argument(metavar="A.gguf")],
    second: Annotated[Path, typer.Argument(metavar="B.gguf")],
    show_all: Annotated[
        bool, typer.Option("--all", help=f"List every tensor, and not only the worst {WORST}.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """List the metadata and the tensors in which two GGUFs differ, the worst first. Exits 1 if there are any."""
    with reporting(verbose) as reporter:
        result = portkit.diff(first, second, reporter=reporter)
    if as_json:
        print_json(result, same=result.same)
    elif result.same:
        echo("Nothing differs.")
    else:
        _print_diff(result, show_all)
    if not result.same:
        raise typer.Exit(1)


def _print_diff(result: diffing.Diff, show_all: bool) -> None:
    words = {diffing.CHANGED: "with other values", diffing.RETYPED: "with the same values in another type or shape"}
    counts = Counter(words.get(each.kind, each.kind) for each in result.tensors)
    kinds = ": " * bool(counts) + ", ".join(f"{count} {kind}" for kind, count in counts.items())
    echo(f"Metadata keys that differ: {len(result.metadata)}. Tensors that differ: {len(result.tensors)}{kinds}.\n")
    listed = [each for each in result.tensors if show_all or each.kind != diffing.RETYPED]
    rows = [("metadata", each.name, _describe(each)) for each in result.metadata]
    print_rows(rows + [("tensor", each.name, _describe(each)) for each in listed[: None if show_all else WORST]])
    if listed[WORST:] and not show_all:
        echo(f"and {len(listed) - WORST} more, which --all lists.")


def _describe(change: diffing.Change) -> str:
    if change.error:
        return f"relative error {change.error:.1e}, most in row {change.row} ({change.detail})"
    return change.detail if change.kind == diffing.CHANGED else ": ".join(filter(None, (change.kind, change.detail)))
