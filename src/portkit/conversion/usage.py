"""Builds the llama.cpp command that runs an output file, with usage notes for its kind of model."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from portkit.checkpoint import Checkpoint, kind
from portkit.checkpoint.sentence_modules import read_dimensions, read_prompts
from portkit.system.processes import shell_join

ADAPTER = "adapter"


@dataclass(frozen=True)
class Usage:
    kind: str
    command: str  # for a shell; words in capitals are the user's to fill in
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
        return [("kind", self.kind), *prompts, *cuts, ("run", self.command)]


def usage(checkpoint: Checkpoint, tensors: Collection[str], file: Path, projector: Path | None) -> Usage:
    if checkpoint.adapter:
        return Usage(ADAPTER, shell_join("llama-cli", "-m", "BASE.gguf", "--lora", file))
    model_kind, sentence = kind.kind_of(checkpoint, tensors), checkpoint.sentence
    length = [word for flag in ("-c", "-ub") for word in (flag, str(sentence.max_length)) if sentence.max_length]
    pooling = [] if sentence.pooling else ["--pooling", "none" if sentence.of("Dense") else "mean"]
    norm = "2" if sentence.normalises else "-1"
    program, *flags = {
        kind.GENERATION: ["llama-cli"],
        kind.ENCODER_DECODER: ["llama-completion", "-p", "TEXT"],
        kind.EMBEDDING: ["llama-embedding", *pooling, *length, "--embd-normalize", norm, "-p", "TEXT"],
        kind.RERANKER: ["llama-server", "--rerank"],
        kind.CLASSIFIER: ["llama-embedding", "--pooling", "rank", "--embd-normalize", "-1", "-p", "TEXT"],
    }[model_kind]
    if projector and program in ("llama-cli", "llama-server"):
        program, flags = program.replace("-cli", "-mtmd-cli"), ["--mmproj", str(projector), *flags]
    basic = Usage(
        kind.describe_kind(model_kind, kind.towers(checkpoint) if projector else []),
        shell_join(program, "-m", file, *flags),
    )
    if model_kind != kind.EMBEDDING:
        return basic
    texts = checkpoint.texts
    return replace(
        basic, prompts=read_prompts(texts), max_tokens=sentence.max_length, dimensions=read_dimensions(texts)
    )
