"""Defines the command `inspect`, for checkpoints and for GGUFs."""

import textwrap
from typing import Annotated, Any

import typer

import portkit
from portkit.checks import PASSED, unproven
from portkit.cli.console import echo, print_json, print_rows, reporting
from portkit.cli.flags import Json, TargetArgument, Verbose, with_flags
from portkit.conversion.outtypes import memory_size
from portkit.errors import InputError, format_size, list_some
from portkit.inference.memory import Memory
from portkit.pipeline.device_support import Offload
from portkit.pipeline.inspecting import Inspection
from portkit.pipeline.inspecting_files import FileInspection, FilesInspection

MEMORY_HEADINGS = ("weights", "KV cache", "compute", "total")
SHOWN_OF_TEMPLATE = 100  # characters


@with_flags(portkit.inspect)
def inspect(
    target: TargetArgument,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Say which file or type to take for this memory.")
    ] = None,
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
    """Show what a checkpoint or a GGUF is, its problems, and the memory that it needs. Writes nothing."""
    with reporting(verbose) as reporter:
        result = portkit.inspect(target, memory=memory, device=device, prove=prove, reporter=reporter, **options)
    is_sound = result.convertible if isinstance(result, Inspection) else not all(each.problems for each in result.files)
    if as_json:
        print_json(result, **{"convertible": is_sound} if isinstance(result, Inspection) else {})
    elif isinstance(result, Inspection):
        _print_checkpoint(result)
    elif result.files[1:]:
        _print_files(result)
    else:
        _print_file(result.source, result.files[0])
    if memory and is_sound and not as_json:
        echo(f"\nFor {memory}, take {result.choice}." if result.choice else f"\n{_explain_no_fit(result, memory)}")
    if not is_sound:
        raise typer.Exit(InputError.exit_code)
    if memory and not result.choice:
        raise typer.Exit(1)


def _explain_no_fit(result: Inspection | FilesInspection, memory: str) -> str:
    available = memory_size(memory, "--memory")
    if isinstance(result, Inspection):
        weights = [each.weights for each in result.memory.values()]
    else:
        sound = (each.memory for each in result.files if each.memory and not each.problems)
        weights = [each.weights + result.projector_bytes for each in sound]
    if weights and min(weights) >= available:
        advice = f"The smallest weights alone take {format_size(min(weights))}. See `portkit convert --fit-memory`."
    else:
        advice = "Give a smaller --context, or see `portkit convert --fit-memory`."
    return f"None runs in {format_size(available)}. {advice}"


def _print_sections(sections: dict[str, list[str]]) -> None:
    print_rows(("" if i else title, line) for title, lines in sections.items() for i, line in enumerate(lines))


def _memory_cells(memory: Memory | None) -> list[str]:
    return list(map(format_size, (memory.weights, memory.cache, memory.compute, memory.total))) if memory else [""] * 4


def _memory_note(memory: Memory) -> str:
    return f"for one conversation of {memory.context:,} tokens, as llama.cpp counts it on a CPU"


def _print_file(label: str, file: FileInspection) -> None:
    template = file.chat_template and " ".join(file.chat_template.split())
    parts = (f"{name} {size}" for name, size in zip(MEMORY_HEADINGS, _memory_cells(file.memory), strict=True))
    _print_sections(
        {
            "file": [f"{label if label.endswith(file.file) else file.file}, {format_size(file.size)}"],
            "name": [file.name or "none"],
            "architecture": [file.architecture or "unknown"],
            "kind": [file.kind],
            "parameters": [f"{file.parameters:,}"],
            "types": [
                ", ".join(f"{kind} ({count / max(1, file.parameters):.1%})" for kind, count in file.types.items())
            ],
            "bits per weight": [f"{file.bits_per_weight:.2f}" + ", with an imatrix" * file.uses_imatrix],
            "context": [f"{file.context_length:,} tokens"] * bool(file.context_length),
            "chat template": [
                textwrap.shorten(template, SHOWN_OF_TEMPLATE, placeholder=" ... (--json has it all)")
                if template
                else "none"
            ],
            "stop tokens": [", ".join(file.stop_tokens) or "none"],
            "stated source": [str(file.stated_source or "none")],
            "memory": [", ".join(parts), _memory_note(file.memory)] if file.memory else [],
            "warnings": list(file.warnings),
            "problems": list(file.problems)
            or ["none found. Only the header was read: `portkit verify` checks the rest."],
        }
    )


def _print_files(result: FilesInspection) -> None:
    rows = (
        [
            each.file,
            format_size(each.size) if each.size else "",  # an unreadable file has no figures
            f"{each.bits_per_weight:.2f}" if each.size else "",
            *_memory_cells(each.memory),
            "has problems" * bool(each.problems),
        ]
        for each in result.files
    )
    print_rows([["file", "size", "bits", *MEMORY_HEADINGS, ""], *rows])
    if memory := next(filter(None, (each.memory for each in result.files)), None):
        tower = f" The projector takes {format_size(result.projector_bytes)} more." * bool(result.projector_bytes)
        echo(f"\nThe memory is {_memory_note(memory)}.{tower}")
    for title, key in (("warning", "warnings"), ("problem", "problems")):
        for text in dict.fromkeys(text for each in result.files for text in getattr(each, key)):
            names = [each.file for each in result.files if text in getattr(each, key)]
            print_rows(
                [[f"{title} in {'every file' if len(names) == len(result.files) else list_some(names)}: {text}"]]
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


def _print_checkpoint(result: Inspection) -> None:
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
    _print_sections(sections)
    if result.memory:
        echo(f"\nThe memory {_memory_note(next(iter(result.memory.values())))}:")
        print_rows(
            [["type", *MEMORY_HEADINGS], *([kind, *_memory_cells(each)] for kind, each in result.memory.items())]
        )
