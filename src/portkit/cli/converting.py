"""Defines the commands `convert`, `convert-lora` and `inspect`."""

from typing import Annotated, Any

import typer

import portkit
from portkit.checks import FAILED, PASSED, unproven
from portkit.cli.console import NOTHING_WRITTEN, echo, print_json, print_rows, reporting
from portkit.cli.fitting import print_plan
from portkit.cli.flags import Json, TargetArgument, Verbose, with_flags
from portkit.cli.verifying import UNPROVEN, print_report, verdict
from portkit.errors import InputError, format_size
from portkit.inference.ollama import local_name
from portkit.options import Options
from portkit.pipeline.converting import supported_models
from portkit.pipeline.device_support import Offload
from portkit.pipeline.result import Conversion
from portkit.system.processes import shell_join

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[-- UPSTREAM_FLAGS]", help="Passed to llama.cpp's script as they are.")
]


@with_flags(portkit.convert)
def convert(
    target: TargetArgument = "", words: Words = None, as_json: Json = False, verbose: Verbose = False, **options: Any
) -> None:
    """Write a GGUF from a port, or from a checkpoint's or an adapter's folder or hub id."""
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
    if rounding := result.manifest and result.manifest.rounding:
        gain = f"mean KL {rounding.kl:.3g} on held-out text, where plain rounding gives {rounding.plain_kl:.3g}"
        rows += [("rounding", f"GPTQ on {rounding.tokens:,} tokens: {gain}. {rounding.note}")]
    rows += [("imatrix", str(result.imatrix))] * bool(result.imatrix)
    if result.modelfile:
        create = shell_join("ollama", "create", local_name(result.path.stem), "-f", result.modelfile)
        rows += [("Modelfile", f"{result.modelfile}, for: {create}")]
    if result.manifest:
        rows += [("overridden", name) for name, each in result.manifest.checks.items() if each.result == FAILED]
        rows += [("not run", line) for line in unproven(result.manifest.checks)]
    usage = result.usage
    print_rows([*rows, *([("kind", usage.kind), *usage.notes] if usage else ())])
    if result.files:
        echo(
            f"\n{verdict(result.report) if result.report else UNPROVEN}", *[f"To try it: {usage.run}"] if usage else ()
        )


def _offload_lines(offload: Offload) -> list[str]:
    missing = f"lacks {', '.join(offload.missing_operations)}, so this model would fall back to the host"
    return [
        f"{offload.backend} {missing if offload.missing_operations else 'has every operation of this model'}.",
        f"It multiplies {', '.join(offload.types)}"
        + f", and not {', '.join(offload.missing_types)}" * bool(offload.missing_types)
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
        result = portkit.inspect(target, device=device, prove=prove, reporter=reporter, **options)
    if as_json:
        print_json(result, convertible=result.convertible)
    else:
        caveat = "Only the headers were read." if result.headers_only else "Values are checked while converting."
        sections = {
            "source": [result.source + (f" at {result.revision}" if result.revision else "")],
            "architecture": [result.architecture or "unknown"],
            "kind": [result.kind] * bool(result.kind),
            "parameters": [f"{result.parameters:,}"] if result.parameters else [],
            "stored as": [", ".join(f"{kind} ({count:,})" for kind, count in result.dtypes.items())]
            if result.dtypes
            else [],
            "quantization": [result.quantization or "none"],
            "files": [", ".join(result.files)],
            "ignored": [", ".join(result.ignored_files)] if result.ignored_files else [],
            "patches": [f"{name}: {defect}" for name, defect in result.patches.items()],
            "output, about": [", ".join(f"{kind} {format_size(n)}" for kind, n in result.output_bytes.items())]
            * bool(result.output_bytes),
            "miniature": [each.reason for each in [result.checks.get("miniature")] if each and each.result == PASSED],
            "device": _offload_lines(result.device) if result.device else [],
            "not run": unproven(result.checks),
            "warnings": list(result.warnings),
            "problems": list(result.problems) or [f"none found. {caveat}"],
        }
        print_rows(("" if i else title, line) for title, lines in sections.items() for i, line in enumerate(lines))
    if not result.convertible:
        raise typer.Exit(InputError.exit_code)
