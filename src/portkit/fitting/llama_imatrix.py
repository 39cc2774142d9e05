"""Measures an imatrix with llama-imatrix, for a model that transformers can't run."""

import re
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion import write
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext
from portkit.errors import ConversionError
from portkit.fitting.calibration import Calibration
from portkit.fitting.calibration_text import too_short
from portkit.gguf_file.imatrix import TEXT_NAME
from portkit.runtime.binaries import open_runtime
from portkit.runtime.build import IMATRIX_TOOL
from portkit.runtime.logs import load_failure
from portkit.system.workspace import workspace

LABEL = "Running the calibration text in llama-imatrix"


def _runnable(context: ConversionContext, folder: Path) -> Path:
    if model := context.checkpoint.gguf:
        return model.first.absolute()
    plain = replace(context, options=context.options.without_type_flags(), largest_file=None)
    lossless = write.write(plain, Artifact(lossless_type(context.checkpoint), folder / "lossless.gguf", folder))
    return Path(link_shards(lossless.shards, folder).name)


def run_llama_imatrix(context: ConversionContext, calibration: Calibration, path: Path) -> None:
    """Write the imatrix to `path`, from the source GGUF or a lossless copy, which llama-imatrix memory-maps."""
    runtime, layout, chunks = open_runtime(context.options.runtime, context.reporter), calibration.layout, 0

    def show(line: str) -> None:
        nonlocal chunks
        runtime.reporter.log(line)
        if match := re.search(r"computing over (\d+) chunks", line):
            chunks = int(match[1])
        elif chunks and (match := re.search(r"\[(\d+)\][^ ]*,$", line)):
            runtime.reporter.progress(LABEL, int(match[1]), chunks, "passages")

    with workspace(path.parent) as folder:
        (folder / TEXT_NAME).write_text(calibration.text, encoding="utf-8", newline="")
        flags: list[str | Path] = [
            "-m",
            _runnable(context, folder),
            "-f",
            TEXT_NAME,
            "-o",
            path.name,
            "--parse-special",
        ]
        flags += [word for flag in ("-c", "-b", "-ub") for word in (flag, str(calibration.schedule.length))]
        flags += ["--output-frequency", str(10**9), "--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]
        flags += ["--process-output" if layout.header.setting("attention.causal") is not False else "--no-ppl"]
        if tokens := calibration.schedule.imatrix_tokens:
            flags += ["--chunks", str(max(2, tokens // calibration.schedule.length))]
        runtime.reporter.step(LABEL)
        for drafts in ([["--nextn"]] if layout.draft_layers else []) + [[]]:  # not every graph runs its draft layers
            code, log = runtime.run(IMATRIX_TOOL, *flags, *drafts, show=show, cwd=folder, records=r"\[\d+\][^ ,]*,$")
            if short := re.search(r"tokenizes to only (\d+) tokens", log):
                raise too_short(int(short[1]), calibration.schedule.length)
            if not code and (folder / path.name).exists():
                (folder / path.name).replace(path)
                return
    advice = "If it can't run this kind of model, choose a type that needs no importance matrix"
    raise ConversionError(f"llama-imatrix failed: {load_failure(log)}. {advice}.", log)
