"""Measures an imatrix (importance matrix) by running the lossless model over the calibration text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.checkpoint.quantization import lossless_type
from portkit.conversion import write
from portkit.conversion.artifact import Artifact, link_shards
from portkit.conversion.context import ConversionContext
from portkit.errors import ConversionError, InputError, list_some
from portkit.fitting.calibration_text import read_calibration
from portkit.gguf_file.imatrix import TEXT_NAME
from portkit.gguf_file.model import GgufModel
from portkit.runtime.binaries import Runtime, open_runtime
from portkit.runtime.build import IMATRIX_TOOL
from portkit.runtime.logs import load_failure
from portkit.system import worker
from portkit.system.workspace import workspace

if TYPE_CHECKING:
    from portkit.reference import chat_rendering
else:
    chat_rendering = worker.module("portkit.reference.chat_rendering")

CONTEXT = 512


@dataclass(frozen=True)
class Calibration:
    """The inputs for measuring an imatrix: the calibration text, and the lossless model on disk."""

    text: str
    model: GgufModel
    runtime: Runtime
    folder: Path

    @property
    def context(self) -> int:
        return min(CONTEXT, self.model.header.setting("context_length") or CONTEXT)


def too_short(tokens: int, context: int) -> InputError:
    return InputError(
        f"The calibration text is too short: it has {tokens:,} tokens, and needs at least {2 * context:,}, "
        f"or about {9 * context:,} characters of English. Give a longer one, or leave out --calibration."
    )


def _calibration_text(context: ConversionContext) -> str:
    entries, checkpoint = read_calibration(context.options.calibration), context.checkpoint
    trust = context.options.trust_remote_code
    if not all(isinstance(entry, str) for entry in entries):
        with workspace() as scratch:
            entries = [*context.worker().run(chat_rendering.render, checkpoint, scratch, trust, entries)]
    text, max_length = "\n\n".join(map(str, entries)), checkpoint.settings.get("max_position_embeddings")
    text = text.rstrip().encode(errors="replace").decode()  # JSON can hold half of a surrogate pair
    if checkpoint.vocabulary and checkpoint.vocabulary.text and type(max_length) is int:  # fail before converting
        count = len(checkpoint.vocabulary.tokenizer.encode(text[: 1000 * CONTEXT], add_special_tokens=False).ids)
        if count < 2 * min(CONTEXT, max_length) - 1:
            raise too_short(count, min(CONTEXT, max_length))
    return text


@contextmanager
def prepare_calibration(context: ConversionContext, parent: Path) -> Iterator[Calibration]:
    """Yield the text and a lossless GGUF, written under `parent` because the system's temp folder is often small."""
    text, runtime = _calibration_text(context), open_runtime(context.options.runtime, context.reporter)
    plain = replace(context, options=context.options.without_type_flags())
    with workspace(parent) as folder:
        lossless = write.write(plain, Artifact(lossless_type(context.checkpoint), folder / "lossless.gguf", folder))
        yield Calibration(text, GgufModel.read(link_shards(lossless.shards, folder)), runtime, folder)


def measure_imatrix(calibration: Calibration, context: ConversionContext) -> Path:
    """Run llama-imatrix over the calibration text, and return the path of the imatrix.

    llama-imatrix memory-maps the model, so it need not fit in RAM, and offloads to any available device.
    """
    runtime, folder, length = calibration.runtime, calibration.folder, calibration.context
    (folder / TEXT_NAME).write_text(calibration.text, encoding="utf-8", newline="")
    chunks, label = 0, "Running the calibration text"
    generates = calibration.model.header.setting("attention.causal") is not False

    def show(line: str) -> None:
        nonlocal chunks
        runtime.reporter.log(line)
        if match := re.search(r"computing over (\d+) chunks", line):
            chunks = int(match[1])
        elif chunks and (match := re.search(r"\[(\d+)\][^ ]*,$", line)):
            runtime.reporter.progress(label, int(match[1]), chunks, "passages")

    runtime.reporter.step(label)
    flags = [
        "-m",
        calibration.model.first.name,
        "-f",
        TEXT_NAME,
        "-o",
        "imatrix.gguf",
        "--parse-special",
        "--output-frequency",
        str(10**9),
    ]
    flags += [word for flag in ("-c", "-b", "-ub") for word in (flag, str(length))]
    flags += [
        "--override-kv",
        "tokenizer.ggml.add_eos_token=bool:false",
        "--process-output" if generates else "--no-ppl",
    ]
    code, log = runtime.run(IMATRIX_TOOL, *flags, show=show, cwd=folder, records=r"\[\d+\][^ ,]*,$")
    if short := re.search(r"tokenizes to only (\d+) tokens", log):
        raise too_short(int(short[1]), length)
    if code or not (folder / "imatrix.gguf").exists():
        advice = "If it can't run this kind of model, choose a type that needs no importance matrix"
        raise ConversionError(f"llama-imatrix failed: {load_failure(log)}. {advice}.", log)
    if unreached := unreached_experts(folder / "imatrix.gguf"):
        layers = (f"{', '.join(map(str, experts))} in {layer}" for layer, experts in unreached.items())
        context.findings.warn(
            f"The calibration text never reached the experts {list_some(layers, 12, '; ')}, so they are quantized "
            "without its guidance. A longer or more varied text may reach them."
        )
    return folder / "imatrix.gguf"


def unreached_experts(imatrix: Path) -> dict[str, list[int]]:
    """Return, for each layer, the experts that no calibration token was routed to."""
    model, idle = GgufModel.read(imatrix), set[tuple[int, int]]()
    for name in model.tensors:
        if match := re.fullmatch(r"blk\.(\d+)\..*\.counts", name):
            counts = memoryview(b"".join(model.pieces(name))).cast("f")
            idle.update((int(match[1]), expert) for expert, count in enumerate(counts) if not count)
    return {f"blk.{layer}": [each for _, each in pairs] for layer, pairs in groupby(sorted(idle), lambda each: each[0])}
