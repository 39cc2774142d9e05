"""Builds the commands that run an output file, with usage notes for its kind of model."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.ggufs import TEMPLATE
from portkit.checkpoint.sentence_modules import read_dimensions, read_prompts
from portkit.gguf_file.model import GgufModel
from portkit.inference.programs import Flag, choose_command
from portkit.runtime.build import CLI
from portkit.system.processes import shell_join

RUN = ("portkit", "run")


@dataclass(frozen=True)
class Usage:
    kind: str
    command: str  # llama.cpp's, for a shell; words in capitals are the user's to fill in
    run: str  # the `portkit run` that does the same
    prompts: dict[str, str] = field(default_factory=dict)  # the prefix to put before a text, for each use
    max_tokens: int | None = None  # sentence-transformers truncates texts to this length; llama.cpp doesn't
    dimensions: int | None = None  # sentence-transformers truncates embeddings to this size

    @property
    def notes(self) -> list[tuple[str, str]]:
        limit = (
            f"{self.max_tokens} tokens. Cut longer texts yourself: sentence-transformers does, and llama.cpp doesn't."
        )
        prompts = [
            ("prompt", f"{json.dumps(text, ensure_ascii=False)} before a {use}") for use, text in self.prompts.items()
        ]
        width = f"Keep a vector's first {self.dimensions} values, as sentence-transformers does (truncate_dim)."
        cuts = [*[("length", limit)] * bool(self.max_tokens), *[("width", width)] * bool(self.dimensions)]
        return [*prompts, *cuts]


def usage(
    checkpoint: Checkpoint, model: GgufModel, file: Path, projector: Path | None, context: int | None = None
) -> Usage | None:
    """Return how to run `model`, which the commands call `file`, or None if it doesn't run by itself."""
    if checkpoint.adapter:
        lora = ("--lora", file)
        return Usage(
            kind.ADAPTER, shell_join(CLI, "-m", "BASE.gguf", *lora), shell_join(*RUN, "BASE.gguf", "--", *lora)
        )
    model_kind, sentence = kind.kind_of(checkpoint, model.tensors), checkpoint.sentence
    if kind.kind_of_file(model) in (kind.PROJECTOR, kind.NO_MODEL):
        return None
    prompt, flags = None, list[Flag]([("-c", str(context))] * bool(context))
    if model_kind == kind.GENERATION and TEMPLATE not in model.header.metadata and not projector:
        prompt = "Once upon a time"
    elif kind.kind_of_file(model) not in (kind.GENERATION, kind.RERANKER) or model_kind == kind.EMBEDDING:
        prompt = "TEXT"
    if model_kind == kind.EMBEDDING and not checkpoint.gguf:  # what a GGUF doesn't record
        flags += [("--pooling", "none")] * (not sentence.pooling and bool(sentence.of("Dense")))
        flags += [("--embd-normalize", "-1")] * (not sentence.normalises)
    command = choose_command(model, file, projector, prompt).with_flags(*flags)
    extra = ["--", *(word for flag in flags for word in flag)] * bool(flags)
    basic = Usage(
        kind.describe_kind(model_kind, kind.towers(checkpoint) if projector else []),
        str(command),
        shell_join(*RUN, file, *["--prompt", prompt] * bool(prompt), *extra),
    )
    if model_kind != kind.EMBEDDING:
        return basic
    texts = checkpoint.texts
    return replace(
        basic, prompts=read_prompts(texts), max_tokens=sentence.max_length, dimensions=read_dimensions(texts)
    )
