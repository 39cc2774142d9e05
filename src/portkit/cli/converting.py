"""Defines the commands `convert` and `convert-lora`."""

from typing import Annotated, Any

import typer

import portkit
from portkit.checks import FAILED, unproven
from portkit.cli.console import NOTHING_WRITTEN, echo, print_json, print_rows, reporting
from portkit.cli.fitting import print_plan
from portkit.cli.flags import Json, TargetArgument, Verbose, with_flags
from portkit.cli.verifying import UNPROVEN, print_report, verdict
from portkit.errors import format_size
from portkit.inference.ollama import local_name
from portkit.options import Options
from portkit.pipeline.converting import supported_models
from portkit.pipeline.result import Conversion
from portkit.system.processes import shell_join

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[-- UPSTREAM_FLAGS]", help="Passed to llama.cpp's script as they are.")
]


@with_flags(portkit.convert)
def convert(
    target: TargetArgument = "", words: Words = None, as_json: Json = False, verbose: Verbose = False, **options: Any
) -> None:
    """Write a GGUF from a checkpoint, an adapter or a port; or quantize, split or join a GGUF."""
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
    if result.manifest and result.manifest.memory:
        rows += [("memory", f"{format_size(result.manifest.memory)}, with the KV cache and the buffers")]
    if quality := result.manifest and "positions" in result.manifest.quality and result.manifest.quality:
        rows += [("quality", f"mean KL {quality['mean_kl']:.3g}, on {quality['positions']:,.0f} positions")]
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
