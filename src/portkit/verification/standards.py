"""What a GGUF is held against: its source model, or a port's oracle."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from filelock import FileLock

from portkit import worker
from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import is_activated, vocabulary_rows
from portkit.checkpoint.quantization import quantized_modules
from portkit.checkpoint.read import with_adapters_tokenizer
from portkit.events import Reporter
from portkit.findings import NOT_RUN, Verdict
from portkit.system.text import read_text
from portkit.system.workspace import workspace, write_atomically
from portkit.tokenization.vocabulary import Vocabulary
from portkit.verification.chat import Chat
from portkit.verification.evaluation import CONTEXT, Scores, Trial
from portkit.verification.expectations import expect_tokens
from portkit.verification.oracle import Oracle, Settings, Tokens, Vectors, digest
from portkit.verification.tensors import Lossless
from portkit.verification.thresholds import MAX_KL

if TYPE_CHECKING:
    from portkit.verification.distance import Distance

NO_ORACLE = "This port has no oracle."


def shipped_corpus() -> str:
    return Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Outline:
    """What transformers says of a source without loading its weights."""

    settings: Settings
    chats: list[Chat]
    no_reference: str | None  # why it can't be expected to run
    takes_positions: bool


@dataclass(frozen=True)
class Original:
    checkpoint: Checkpoint
    adapter: Adapter | None
    outline: Outline
    lossless: Lossless
    trust_remote_code: bool
    shared: Path | None = None  # keeps transformers' answers for this source's other files

    @contextmanager
    def answers(self) -> Iterator[Path]:
        """A folder for them. Whoever finds one missing makes it, and the others wait."""
        with FileLock(self.shared / "lock") if self.shared else workspace() as own:
            yield self.shared or cast(Path, own)

    def run(self, job: str, *arguments: Any) -> Any:
        """One of the jobs in verification/reference.py that load the model."""
        with workspace() as scratch:
            source, trust = (self.checkpoint, self.adapter, scratch), self.trust_remote_code
            return worker.run(f"portkit.verification.reference:{job}", *source, trust, *arguments, trust=trust)

    def answer(self, job: str, what: str, reporter: Reporter, *arguments: Any) -> Any:
        """Such a job's result, or the verdict that there is no reference."""
        if reason := self.outline.no_reference:
            return Verdict(NOT_RUN, reason)
        reporter.step(f"Running {what} in transformers")
        return self.run(job, *arguments)


@dataclass(frozen=True)
class Standard:
    label: str
    corpus: str
    context: int = CONTEXT
    tokens: Tokens | None = None
    settings: Settings | None = None
    vocabulary: Vocabulary | None = None
    quantized: bool = False
    oracle: Oracle | None = None
    original: Original | None = None

    def max_kl(self, file_type: str) -> float:
        return (MAX_KL | (self.oracle.max_kl if self.oracle else {}))[file_type]

    def distances(self, runs: Sequence[Scores], trial: Trial) -> "list[Distance] | Verdict":
        """Or why there are none."""
        import numpy as np

        from portkit.verification.distance import distance, distance_from_oracle

        if self.oracle and self.oracle.logits:
            return [distance_from_oracle(scores, self.oracle.logits) for scores in runs]
        if not self.original:
            return Verdict(NOT_RUN, NO_ORACLE)
        with self.original.answers() as folder:
            paths = [folder / f"{digest([repr(scores.passages)])}.npy" for scores in runs]
            wanted = {path: scores.passages for path, scores in zip(paths, runs, strict=True) if not path.exists()}
            if wanted and (why := self.original.answer("predict", "the source", trial.runtime.reporter, wanted)):
                return cast(Verdict, why)
            return [distance(scores, list(np.load(path))) for path, scores in zip(paths, runs, strict=True)]

    def vectors(self, asked: Vectors, trial: Trial) -> list[list[float]] | Verdict:
        """Or why there are none."""
        if not self.original:
            return asked.outputs
        with self.original.answers() as folder:
            if not (path := folder / f"{digest([repr(asked)])}.json").exists():
                found = self.original.answer("vectors", "the source", trial.runtime.reporter, asked)
                if isinstance(found, Verdict):
                    return found
                write_atomically(path, json.dumps(found))
            return cast(list[list[float]], json.loads(path.read_text()))


def from_oracle(oracle: Oracle, port: str) -> Standard:
    return Standard(
        f"the oracle of {port} ({oracle.made_with})",
        oracle.logits.corpus if oracle.logits else shipped_corpus(),
        oracle.logits.context if oracle.logits else CONTEXT,
        oracle.tokens,
        oracle.settings,
        quantized=oracle.quantized_source,
        oracle=oracle,
    )


def from_source(
    checkpoint: Checkpoint, adapter: Adapter | None, trial: Trial, lossless: Lossless, shared: Path | None = None
) -> Standard:
    tokenized, rows, trust = checkpoint, None, trial.trust_remote_code
    if adapter and not trial.lora:  # a merged model has the fine-tune's tokenizer, and perhaps more rows
        tokenized = with_adapters_tokenizer(checkpoint, adapter)
        rows = vocabulary_rows(tokenized, adapter)
    elif adapter and is_activated(adapter):  # llama-server switches it on; the runtime itself applies it throughout
        config = json.dumps(adapter.config | {"alora_invocation_tokens": None})
        adapter = replace(adapter, texts=adapter.texts | {"adapter_config.json": config})
    with workspace() as scratch:
        # With the tree, so that the same worker can go on to convert.
        job = ("portkit.verification.reference:outline", tokenized, scratch, trust)
        outline: Outline = worker.run(*job, tree=lossless.tree, trust=trust)
    source = checkpoint.source
    return Standard(
        f"{source.label}{f'@{source.revision}' if source.revision else ''}"
        + (f" + {adapter.source.label}" if adapter else ""),
        read_text(trial.corpus) if trial.corpus else shipped_corpus(),
        min(CONTEXT, outline.settings.context_length or CONTEXT),
        expect_tokens(tokenized, rows) if tokenized.vocabulary else None,
        outline.settings,
        tokenized.vocabulary,
        bool(quantized_modules(checkpoint)),
        original=Original(checkpoint, adapter, outline, lossless, trust, shared),
    )
