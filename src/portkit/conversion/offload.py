"""`inspect --device`: whether a backend can run all of a model, from its graph and llama.cpp's own table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from portkit.checkpoint import Checkpoint
from portkit.conversion import lossless
from portkit.errors import ConversionError, PortkitError
from portkit.events import Reporter
from portkit.gguf_file.header import parse_header
from portkit.gguf_file.scan import Stream
from portkit.intake.options import Asked, Options
from portkit.system.workspace import workspace
from portkit.upstream.backends import Backend
from portkit.upstream.runtime import open_runtime
from portkit.verification.device import Lookups
from portkit.verification.evaluation import Passages, Trial
from portkit.verification.probe import Probe


@dataclass(frozen=True)
class Offload:
    backend: str
    missing_operations: tuple[str, ...]  # of a q8_0 file; they would run on the host
    types: tuple[str, ...]  # of the matrices that it multiplies
    missing_types: tuple[str, ...]


class _Enough(PortkitError):
    """Ends a conversion whose header is all that is wanted."""


def _keep_header(path: Path, chunks: Iterator[memoryview]) -> None:
    """Write a sparse file with the header, and zeros for weights."""
    stream = Stream(chunks)
    with path.open("wb") as file:

        def read(count: int) -> memoryview:
            file.write(data := stream.read(count))
            return data

        file.truncate(parse_header(read, path.name).end + 4096)
    raise _Enough("The header has been written.")


def offload(backend: Backend, checkpoint: Checkpoint, options: Options, reporter: Reporter) -> Offload:
    runtime, options = open_runtime(None, reporter), replace(options, upstream_args=(), asked=Asked())
    with workspace() as scratch:
        reporter.step("Building its graph")
        with suppress(_Enough):
            consumer = partial(_keep_header, scratch / "hollow.gguf")
            lossless.stream(checkpoint, None, options, Reporter(), "q8_0", options.pre_tokenizer, consumer)
        probe = Probe(Trial(runtime, runtime_args=("--no-repack",)), scratch)
        run, answer = probe.run(scratch / "hollow.gguf", Passages([[0] * 32], None, 16), logits="", operations=True)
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
