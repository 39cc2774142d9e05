"""verify."""

from pathlib import Path
from typing import Annotated

import typer

from portkit.cli.console import (
    Json,
    MaxKl,
    Revision,
    RuntimeDir,
    Strict,
    Trust,
    Verbose,
    print_json,
    print_rows,
    reporting,
)
from portkit.findings import FAILED, LIMITED, NOT_RUN
from portkit.verification import api
from portkit.verification.report import Report


def verify(
    gguf: Annotated[Path, typer.Argument(metavar="GGUF", help="The file, whoever made it.")],
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[-- RUNTIME_FLAGS]", help="Passed to llama-perplexity.")
    ] = None,
    source: Annotated[
        str | None, typer.Option("--source", metavar="SOURCE", help="The source model's folder or hub id.")
    ] = None,
    port: Annotated[
        str | None, typer.Option("--port", metavar="PORT", help="Use this port's oracle; needs no weights.")
    ] = None,
    revision: Revision = None,
    lora: Annotated[Path | None, typer.Option(metavar="FILE", help="A GGUF adapter to run on top of the file.")] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="DIR", help="The PEFT adapter that it, or a merged file, came from.")
    ] = None,
    strict: Strict = False,
    max_kl: MaxKl = None,
    corpus: Annotated[Path | None, typer.Option(metavar="FILE", help="Another text to compare logits on.")] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Run fully offloaded to this device.")] = None,
    runtime: RuntimeDir = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Check that a GGUF is the same model as its source, or as a port's oracle."""
    with reporting(verbose) as reporter:
        report = api.verify(
            gguf,
            source=source,
            port=port,
            revision=revision,
            lora=lora,
            adapter=adapter,
            strict=strict,
            max_kl=max_kl,
            corpus=corpus,
            device=device,
            runtime=runtime,
            trust_remote_code=trust_remote_code,
            runtime_args=words or (),
            reporter=reporter,
        )
    if as_json:
        print_json(report, passed=report.passed, complete=report.complete)
    else:
        print_report(report)
    if not report.passed:
        raise typer.Exit(1)


def print_report(report: Report) -> None:
    print(f"{report.file} ({report.file_type}) on {report.device}, against {report.reference}\n")
    print_rows(
        [
            ("check", "result", "threshold", "figure"),
            *((c.name, c.status, c.threshold, c.figure) for c in report.checks),
        ]
    )
    print()
    for check in report.checks:
        if check.detail:
            print(f"{check.name}: {check.detail}")

    def named(status: str) -> str:
        return ", ".join(check.name for check in report.checks if check.status == status)

    if named(FAILED):
        print(f"FAILED: {named(FAILED)}.")
    elif not report.complete:
        print(f"NOT PROVEN: nothing failed, but these did not run: {named(NOT_RUN)}.")
    else:
        print(f"PASSED, within llama.cpp's own limits on {named(LIMITED)}." if named(LIMITED) else "PASSED.")
