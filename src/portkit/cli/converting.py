"""convert, convert-lora and inspect."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from portkit.checkpoint.source import open_source
from portkit.cli.console import (
    NOTHING_WRITTEN,
    TARGET,
    Calibration,
    Commit,
    Json,
    MaxKl,
    MergeLora,
    Overwrite,
    PortSource,
    PreTokenizer,
    Revision,
    RuntimeDir,
    Skip,
    Strict,
    Subfolder,
    Trust,
    Verbose,
    print_json,
    print_rows,
    reporting,
    say,
)
from portkit.cli.fitting import print_plan
from portkit.cli.verifying import print_report
from portkit.conversion import inspection, pipeline
from portkit.conversion.api import supported_models
from portkit.conversion.artifact import Conversion
from portkit.conversion.offload import Offload
from portkit.conversion.outtypes import chosen
from portkit.conversion.reading import ask
from portkit.conversion.request import Request
from portkit.errors import InputError, size
from portkit.findings import FAILED, PASSED, unproven
from portkit.intake.adapters import Base
from portkit.intake.options import Options
from portkit.intake.port import Port, find_port
from portkit.intake.targets import Target, resolve

Words = Annotated[
    list[str] | None, typer.Argument(metavar="[-- UPSTREAM_FLAGS]", help="Passed to llama.cpp's script as they are.")
]
Outfile = Annotated[
    str | None, typer.Option("--outfile", "-o", metavar="PATH", help="A file or a folder. [default: NAME-TYPE.gguf]")
]
ModelName = Annotated[str | None, typer.Option(metavar="NAME", help="The name in the metadata.")]
Without = Annotated[list[str] | None, typer.Option(metavar="PATCH", help="Leave a patch out. Repeatable.")]
Wrapper = Annotated[Path | None, typer.Option(hidden=True)]  # set by a convert_wrapper.py that is run by its path


def convert(
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help=TARGET)] = None,
    words: Words = None,
    outtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="f32, f16, bf16, q8_0, q4_k_m or any llama-quantize type. [default: a port's own, or auto]",
        ),
    ] = None,
    outfile: Outfile = None,
    overwrite: Overwrite = False,
    model_name: ModelName = None,
    source: PortSource = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    stream: Annotated[bool, typer.Option("--stream", help="Read a hub id's weights without storing them.")] = False,
    merge_lora: MergeLora = None,
    imatrix: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An importance matrix for llama-quantize.")
    ] = None,
    calibration: Calibration = None,
    fit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Write the best file that is no larger: bytes, 4.5GB or 4.25bpw.")
    ] = None,
    tensor_type: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN=TYPE", help="The type of the tensors that match. Repeatable.")
    ] = None,
    token_embedding_type: Annotated[str | None, typer.Option(metavar="TYPE", help="The embeddings' type.")] = None,
    output_tensor_type: Annotated[str | None, typer.Option(metavar="TYPE", help="The head's type.")] = None,
    no_mmproj: Annotated[bool, typer.Option("--no-mmproj", help="Leave a vision or audio tower out.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Publish the file only if `portkit verify` passes.")] = False,
    strict: Strict = False,
    max_kl: MaxKl = None,
    runtime: RuntimeDir = None,
    upstream: Commit = None,
    without: Without = None,
    skip_check: Skip = None,
    pre_tokenizer: PreTokenizer = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
    verbose: Verbose = False,
    wrapper: Wrapper = None,
) -> None:
    """Write a GGUF from a port, a checkpoint folder or a hub id."""
    if target and target.startswith("--"):  # no target came before the `--`
        words = [target, *(words or ())]
        target = None
    options = Options(
        outfile=outfile,
        overwrite=overwrite,
        model_name=model_name,
        upstream=upstream,
        without=tuple(without or ()),
        skip_checks=tuple(skip_check or ()),
        pre_tokenizer=pre_tokenizer,
        trust_remote_code=trust_remote_code,
        imatrix=imatrix,
        calibration=calibration,
        tensor_types=tuple(tensor_type or ()),
        token_embedding_type=token_embedding_type,
        output_tensor_type=output_tensor_type,
        runtime=runtime,
        max_kl=max_kl,
        mmproj=not no_mmproj,
        stream=stream,
        wrapper=wrapper,
        upstream_args=tuple(words or ()),
        single_use=True,
    )
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        options = replace(options, outtype=chosen(outtype, fit))
        if "print_supported_models" in ask(options.settled(), reporter):
            say("\n".join(supported_models(options, reporter)))
            return
        if wrapper and (wrapper.parent / "port.toml").exists():
            resolved = resolve(Port.read(wrapper.parent), source or target, revision, subfolder)
        elif target:
            resolved = resolve(target, source, revision, subfolder)
        else:
            raise InputError(f"Say what to convert. {TARGET}")
        merge = open_source(merge_lora) if merge_lora else None
        (result,) = pipeline.run(Request(resolved, options, merge=merge, verify=verify, strict=strict), reporter)
    _print_conversion(result, as_json)


def convert_lora(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="A PEFT adapter's folder or hub id.")],
    words: Words = None,
    base: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="The base's folder or hub id; its config is enough. [default: the adapter's]"
        ),
    ] = None,
    outtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="f32, f16, bf16, q8_0 or auto. [default: f32]")
    ] = None,
    outfile: Outfile = None,
    overwrite: Overwrite = False,
    model_name: ModelName = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    base_revision: Annotated[str | None, typer.Option(metavar="REV", help="The base's branch, tag or commit.")] = None,
    base_subfolder: Annotated[str | None, typer.Option(metavar="DIR", help="The base's folder in its source.")] = None,
    upstream: Commit = None,
    without: Without = None,
    skip_check: Skip = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
    verbose: Verbose = False,
    wrapper: Wrapper = None,
) -> None:
    """Write a GGUF adapter from a PEFT LoRA."""
    with reporting(verbose, NOTHING_WRITTEN) as reporter:
        port = find_port(wrapper.parent, named=True) if wrapper else None
        options = Options(
            outtype=outtype or (port.settings.outtype if port else None),
            outfile=outfile,
            overwrite=overwrite,
            model_name=model_name,
            upstream=upstream,
            without=tuple(without or ()),
            skip_checks=tuple(skip_check or ()),
            trust_remote_code=trust_remote_code,
            wrapper=wrapper,
            upstream_args=tuple(words or ()),
            single_use=True,
        )
        target = Target(open_source(adapter, revision, subfolder), None)
        (result,) = pipeline.run(Request(target, options, Base(base, base_revision, base_subfolder)), reporter)
    _print_conversion(result, as_json)


def _print_conversion(result: Conversion, as_json: bool) -> None:
    if as_json:
        print_json(result, path=str(result.path) if result.files else None, size=result.size, sha256=result.sha256)
        return
    if result.report:
        print_report(result.report)
        say()
    if result.manifest and result.manifest.plan:
        print_plan(result.manifest.plan)
    rows = [("patches", ", ".join(result.patches) or "none"), *(("dry run", line) for line in result.printed)]
    for part in (result, *filter(None, [result.projector])):
        for path, output in zip(part.files, part.manifest.outputs if part.manifest else (), strict=True):
            rows += [
                ("wrote", str(path)),
                ("size", f"{size(output.size)} ({output.size:,} bytes)"),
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


def inspect(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=TARGET)],
    source: PortSource = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    upstream: Commit = None,
    skip_check: Skip = None,
    pre_tokenizer: PreTokenizer = None,
    trust_remote_code: Trust = False,
    prove: Annotated[
        bool, typer.Option("--prove", help="Try a miniature of it in llama.cpp and transformers.")
    ] = False,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Say what this backend, such as ET, can't run.")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Say what a checkpoint is, what is wrong with it, and which patches it will get. Writes nothing."""
    with reporting(verbose) as reporter:
        found = inspection.inspect(
            target,
            source=source,
            revision=revision,
            subfolder=subfolder,
            upstream=upstream,
            skip_checks=skip_check or (),
            pre_tokenizer=pre_tokenizer,
            trust_remote_code=trust_remote_code,
            device=device,
            prove=prove,
            reporter=reporter,
        )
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
            "output, about": [", ".join(f"{kind} {size(n)}" for kind, n in found.output_bytes.items())]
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
