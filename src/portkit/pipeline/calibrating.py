"""Defines `portkit.imatrix`, which measures an importance matrix."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portkit.conversion.context import new_context
from portkit.conversion.destination import output_at
from portkit.conversion.outtypes import IMATRIX
from portkit.conversion.target import resolve_target
from portkit.events import SILENT, Reporter
from portkit.gguf_file.header import read_header
from portkit.gguf_file.imatrix import unreached_experts
from portkit.options import AdapterOptions, Options, PathLike, ReadingOptions, SourceOptions, takes_options
from portkit.pipeline import stages
from portkit.system.machine import file_sha256


@dataclass(frozen=True)
class Imatrix:
    path: Path
    sha256: str
    tokens: int
    unreached: dict[str, list[int]]  # the experts that no token chose, by layer
    warnings: tuple[str, ...]


@takes_options(
    "calibration",
    "calibration_tokens",
    "outfile",
    "overwrite",
    SourceOptions,
    "merge_lora",
    AdapterOptions,
    "runtime",
    ReadingOptions,
    "chat_template",
)
def imatrix(target: PathLike, *, reporter: Reporter = SILENT, **options: Any) -> Imatrix:
    """Measure an imatrix (importance matrix) for llama-quantize, on `calibration` or on portkit's own text.

    Args:
        target: A port's name, a port's folder, a checkpoint's folder or a hub id.
        reporter: Gets the progress and the warnings.
    """
    chosen = Options(outtype="q4_k_m", verify=False, **options)  # any type that takes an imatrix
    context = new_context(resolve_target(target, chosen), chosen, reporter)
    name = f"{context.target.file_stem}.imatrix.gguf"
    result = stages.run(context, lambda context: output_at(context, IMATRIX, chosen.outfile, name))
    metadata = read_header(path := result.path).metadata
    tokens = metadata["imatrix.chunk_count"] * metadata["imatrix.chunk_size"]
    return Imatrix(path, file_sha256(path), tokens, unreached_experts(path), result.warnings)
