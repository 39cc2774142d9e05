"""Implements `portkit.inspect` for a GGUF, and for a folder or a repository of them. Only headers are read."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from portkit.checkpoint import ggufs, kind
from portkit.checkpoint.hub.client import HubFile
from portkit.checkpoint.source import Source
from portkit.errors import ConversionError, InputError, OutOfResources
from portkit.gguf_file.header import shards
from portkit.gguf_file.model import GgufModel
from portkit.inference.diagnosis import diagnose
from portkit.inference.memory import Memory, measure_memory
from portkit.inference.programs import usual_context
from portkit.pipeline.stated_source import StatedSource, stated_source
from portkit.runtime.binaries import Runtime
from portkit.system.workspace import workspace


@dataclass(frozen=True)
class FileInspection:
    file: str
    size: int = 0  # of all its shards
    name: str | None = None
    architecture: str | None = None
    kind: str = ""
    parameters: int = 0
    types: dict[str, int] = field(default_factory=dict)  # parameters by tensor type
    bits_per_weight: float = 0
    uses_imatrix: bool = False
    context_length: int = 0
    chat_template: str | None = None
    stop_tokens: tuple[str, ...] = ()
    stated_source: StatedSource | None = None
    memory: Memory | None = None
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class FilesInspection:
    """The GGUFs that a name stands for, the largest first."""

    source: str
    files: tuple[FileInspection, ...]
    projector_bytes: int = 0  # of a projector that lies beside them, and takes memory too
    choice: str | None = None  # with `memory`: the largest file that is sound and fits


def largest_that_fits(needs: Mapping[str, Memory], available: int) -> str | None:
    fitting = [name for name, memory in needs.items() if memory.total <= available]
    return max(fitting, key=lambda name: needs[name].weights, default=None)


def inspect_files(
    label: str, sources: Sequence[Source], runtime: Runtime, context: int | None, available: int | None
) -> FilesInspection:
    files = []
    for source in sources:
        runtime.reporter.step(f"Reading the header of {source.names[0]}")
        try:
            files.append(_inspect_file(source, runtime, context))
        except InputError as error:
            if not sources[1:]:
                raise
            files.append(FileInspection(source.names[0], problems=(str(error),)))
    needs = {each.file: each.memory for each in files if each.memory and not each.problems}
    tower = _projector_bytes(sources[0])
    choice = None if available is None else largest_that_fits(needs, available - tower)
    return FilesInspection(label, tuple(sorted(files, key=lambda each: -each.size)), tower, choice)


def _projector_bytes(source: Source) -> int:
    """Return the size of the smallest projector in the same folder or repository."""
    names = ggufs.projectors_beside(source)
    sizes = (
        source.path(n).stat().st_size if source.folder else HubFile.at(*source.on_hub(n)).stated()[0] for n in names
    )
    return min(sizes, default=0)


def _inspect_file(source: Source, runtime: Runtime, context: int | None) -> FileInspection:
    with workspace() as scratch:
        model = GgufModel.read(ggufs.first_shard(source, scratch))
        facts = _describe(source, model)
        if facts.kind in (kind.ADAPTER, kind.PROJECTOR, kind.NO_MODEL):
            return replace(facts, warnings=("It doesn't run by itself, so llama.cpp wasn't asked about it.",))
        diagnosis, memory = diagnose(runtime.engine(scratch).probe(), model), None
        try:
            memory = measure_memory(runtime, model, [context or usual_context(model)])[0] if diagnosis.loads else None
        except OutOfResources:
            raise
        except ConversionError as error:
            diagnosis.warnings.append(str(error))
    if context and 0 < facts.context_length < context:
        diagnosis.warnings.append(f"It was trained for {facts.context_length:,} tokens, which is less than --context.")
    pieces = model.header.get("tokenizer.ggml.tokens", list) or []
    stops = tuple(str(pieces[i]) for i in diagnosis.stops if i < len(pieces))
    return replace(
        facts, stop_tokens=stops, memory=memory, problems=tuple(diagnosis.problems), warnings=tuple(diagnosis.warnings)
    )


def _describe(source: Source, model: GgufModel) -> FileInspection:
    header, types = model.header, Counter[str]()
    for _, tensor in model.tensors.values():
        types[tensor.type] += math.prod(tensor.shape)
    return FileInspection(
        source.names[0],
        sum(path.stat().st_size for path in shards(model.first)),
        header.get("general.name", str),
        header.get("general.architecture", str),
        kind.kind_of_file(model),
        model.parameters,
        dict(types.most_common()),
        round(8 * model.weight_bytes / max(1, model.parameters), 2),
        any(key.startswith("quantize.imatrix") for key in header.metadata),
        header.count("context_length"),
        header.get(ggufs.TEMPLATE, str),
        stated_source=stated_source(source, header),
    )
