"""Implements `inspect --device`: compares a model's graph with llama.cpp's table of what a backend supports."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from portkit.conversion import lossless
from portkit.conversion.context import ConversionContext
from portkit.conversion.write import with_separate_findings
from portkit.errors import ConversionError
from portkit.runtime.binaries import open_runtime
from portkit.runtime.engine import Passages
from portkit.system.workspace import workspace
from portkit.upstream.backends import Backend
from portkit.verification.device import Lookups

if TYPE_CHECKING:
    from portkit.wrappers.lossless_model import LosslessModel


@dataclass(frozen=True)
class Offload:
    backend: str
    missing_operations: tuple[str, ...]  # of a q8_0 file; they would run on the host
    types: tuple[str, ...]  # of the matrices that it multiplies
    missing_types: tuple[str, ...]


def _keep_header(path: Path, model: "LosslessModel", _: object) -> None:
    """Write a sparse file with the header, and zeros for weights."""
    with path.open("wb") as file:
        file.write(model.headers[0])
        file.truncate(model.header.padded_end)


def offload(backend: Backend, context: ConversionContext) -> Offload:
    reporter, plain = context.reporter, with_separate_findings(context.without_flags())
    runtime = open_runtime(None, reporter)
    with workspace() as scratch:
        reporter.step("Building its graph")
        lossless.consume(plain, "q8_0", plain.options.pre_tokenizer, partial(_keep_header, scratch / "header.gguf"))
        probe = runtime.engine(scratch, arguments=("--no-repack",)).probe()
        run, answer = probe.run(scratch / "header.gguf", Passages([[0] * 32], None, 16), logits="", operations=True)
    if run.failure:
        raise ConversionError(f"llama.cpp can't build this model's graph: {run.failure}", run.log)
    lookups, types = Lookups(), backend.matrix_types()
    offloaded = [each for each in answer["operations"] if not lookups.include(each["op"], each["name"], each["source"])]
    return Offload(
        backend.name,
        tuple(dict.fromkeys(filter(None, map(backend.lacks, offloaded)))),
        tuple(kind for kind, supported in types.items() if supported),
        tuple(kind for kind, supported in types.items() if not supported),
    )
