"""Asks llama.cpp how much memory a GGUF takes to run. No weight is read, and nothing is allocated."""

from collections.abc import Iterable

from portkit.errors import ConversionError
from portkit.gguf_file.model import GgufModel
from portkit.inference.programs import usual_context
from portkit.runtime.binaries import Runtime
from portkit.stored import Record
from portkit.system.workspace import workspace

LONGER_CONTEXTS = (16_384, 32_768, 131_072)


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
    usual, trained = usual_context(model), model.header.setting("context_length") or 0
    return sorted({usual, max(usual, trained), *(each for each in LONGER_CONTEXTS if each < trained)})


def measure_memory(runtime: Runtime, model: GgufModel, contexts: Iterable[int]) -> list[Memory]:
    with workspace() as scratch:
        probe = runtime.engine(scratch).probe()
        answer, log = probe.ask(model.first, ["-c", "256"], runs=[], weights=False, memory=list(contexts))
    if "error" in answer:
        raise ConversionError(f"llama.cpp can't plan the memory for {model.first.name}: {answer['error']}", log)
    return [Memory(**each) for each in answer["memory"]]
