"""Asks llama.cpp how much memory a GGUF takes to run. No weight is read, and nothing is allocated."""

from collections.abc import Iterable, Sequence

from portkit.errors import ConversionError
from portkit.gguf_file.assembling import without_weights
from portkit.gguf_file.model import GgufModel
from portkit.inference.programs import usual_context
from portkit.runtime.binaries import Runtime
from portkit.stored import Record
from portkit.system.workspace import workspace

LONGER_CONTEXTS, MOST_TYPICAL = (16_384, 32_768, 131_072), 2**20


class Memory(Record):
    """The bytes that llama.cpp allocates on the CPU for one conversation, with its default batch and 16-bit cache."""

    context: int  # tokens
    weights: int
    cache: int  # the KV cache, and any recurrent state
    compute: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


def typical_contexts(model: GgufModel) -> list[int]:
    """Return the usual context, some longer ones, and the one that the model was trained for."""
    usual, trained = usual_context(model), min(model.header.count("context_length"), MOST_TYPICAL)
    return sorted({usual, max(usual, trained), *(each for each in LONGER_CONTEXTS if each < trained)})


def measure_memory(runtime: Runtime, model: GgufModel, contexts: Iterable[int]) -> list[Memory]:
    with workspace() as scratch:
        probe = runtime.engine(scratch).probe()
        answer, log = probe.ask(model.first, ["-c", "256"], runs=[], weights=False, memory=list(contexts))
    if "error" in answer:
        raise ConversionError(f"llama.cpp can't plan the memory for {model.first.name}: {answer['error']}", log)
    return [Memory(**each) for each in answer["memory"]]


def planned_memory(runtime: Runtime, headers: Sequence[bytes], context: int | None) -> Memory:
    """Return the memory of a model that is not written yet, in this context or the usual one."""
    with workspace() as folder:
        model = without_weights(headers, folder)
        return measure_memory(runtime, model, [context or usual_context(model)])[0]
