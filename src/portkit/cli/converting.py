"""convert, convert-lora and inspect."""

from typing import Annotated, Any

import typer

import portkit
from portkit.checks import FAILED, PASSED, unproven
from portkit.cli.console import NOTHING_WRITTEN, echo, print_json, print_rows, reporting
from portkit.cli.fitting import print_plan
from portkit.cli.flags import Json, TargetArgument, Verbose, with_flags
from portkit.cli.verifying import print_report
from portkit.errors import InputError, format_size
from portkit.options import Options
from portkit.pipeline.converting import supported_models
from portkit.pipeline.device_support import Offload
from portkit.pipeline.result import Conversion

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[-- UPSTREAM_FLAGS]", help="Passed to llama.cpp's script as they are.")
]


@with_flags(portkit.convert)
def convert(
    target: TargetArgument = "", words: Words = None, as_json: Json = False, verbose: Verbose = False, **options: Any
) -> None:
    """Write a GGUF from a port, a checkpoint folder or a hub id."""
    if target.startswith("--"):  # no target came before the `--`
        target, words = "", [target, *(words or ())]
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        if names := supported_models(Options(upstream=options["upstream"], upstream_args=tuple(words or ())), reporter):
            echo("\n".join(names))
            return
        result = portkit.convert(target, upstream_args=words, reporter=reporter, **options)
    _print_conversion(result, as_json)


@with_flags(portkit.convert_lora)
def convert_lora(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="A PEFT adapter's folder or hub id.")],
    words: Words = None,
    outtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="f32, f16, bf16, q8_0 or auto. The default is f32.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Write a GGUF adapter from a PEFT LoRA."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        result = portkit.convert_lora(adapter, outtype=outtype, upstream_args=words, reporter=reporter, **options)
    _print_conversion(result, as_json)


def _print_conversion(result: Conversion, as_json: bool) -> None:
    if as_json:
        print_json(result, path=str(result.path) if result.files else None, size=result.size, sha256=result.sha256)
        return
    if result.report:
        print_report(result.report)
        echo()
    if result.manifest and result.manifest.plan:
        print_plan(result.manifest.plan)
    rows = [("patches", ", ".join(result.patches) or "none"), *(("dry run", line) for line in result.printed)]
    for part in (result, *filter(None, [result.projector])):
        for path, output in zip(part.files, part.manifest.outputs if part.manifest else (), strict=True):
            rows += [
                ("wrote", str(path)),
                ("size", f"{format_size(output.size)} ({output.size:,} bytes)"),
                ("sha256", output.sha256),
            ]
        rows += [("manifest", str(part.manifest_path))] * bool(part.manifest)
    rows += [("imatrix", str(result.imatrix))] * bool(result.imatrix)
    if result.manifest:
        rows += [("overridden", name) for name, each in result.manifest.checks.items() if each.result == FAILED]
        rows += [("not run", line) for line in unproven(result.manifest.checks)]
    print_rows([*rows, *(result.usage.notes if result.usage else ())])


def _offload_lines(found: Offload) -> list[str]:
    missing = f"lacks {', '.join(found.missing_operations)}, so this model would fall back to the host"
    return [
        f"{found.backend} {missing if found.missing_operations else 'has every operation of this model'}.",
        f"It multiplies {', '.join(found.types)}"
        + f", and not {', '.join(found.missing_types)}" * bool(found.missing_types)
        + ".",
        "This is read from llama.cpp's table. `portkit verify --device` is the test.",
    ]


@with_flags(portkit.inspect)
def inspect(
    target: TargetArgument,
    prove: Annotated[
        bool, typer.Option("--prove", help="Try a miniature of it in llama.cpp and transformers.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Say what this backend, such as ET, can't run.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
    **options: Any,
) -> None:
    """Show what a checkpoint is, its problems and its patches. Writes nothing."""
    with reporting(verbose) as reporter:
        found = portkit.inspect(target, device=device, prove=prove, reporter=reporter, **options)
    if as_json:
        print_json(found, convertible=found.convertible)
    else:
        unseen = "Only the headers were read." if found.headers_only else "Values are checked while converting."
        sections = {
            "source": [found.source + (f" at {found.revision}" if found.revision else "")],
            "architecture": [found.architecture or "unknown"],
            "kind": [found.kind] * bool(found.kind),
            "parameters": [f"{found.parameters:,}"] if found.parameters else [],
            "stored as": [", ".join(f"{kind} ({count:,})" for kind, count in found.dtypes.items())]
            if found.dtypes
            else [],
            "quantization": [found.quantization or "none"],
            "files": [", ".join(found.files)],
            "ignored": [", ".join(found.ignored_files)] if found.ignored_files else [],
            "patches": [f"{name}: {defect}" for name, defect in found.patches.items()],
            "output, about": [", ".join(f"{kind} {format_size(n)}" for kind, n in found.output_bytes.items())]
            * bool(found.output_bytes),
            "miniature": [each.reason for each in [found.checks.get("miniature")] if each and each.result == PASSED],
            "device": _offload_lines(found.device) if found.device else [],
            "not run": unproven(found.checks),
            "warnings": list(found.warnings),
            "problems": list(found.problems) or [f"none found. {unseen}"],
        }
        print_rows(("" if i else title, line) for title, lines in sections.items() for i, line in enumerate(lines))
    if not found.convertible:
        raise typer.Exit(InputError.exit_code)
