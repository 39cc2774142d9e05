"""The reference that a GGUF is compared with: its source model, or a port's oracle (the source's stored outputs)."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, cast

from filelock import FileLock

from portkit.checkpoint import Adapter, Checkpoint
from portkit.checkpoint.adapter import is_activated, vocabulary_rows
from portkit.checkpoint.quantization import lossless_type, quantized_modules
from portkit.checkpoint.read import vocabulary_from
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary
from portkit.checkpoint.tuning import with_adapters_tokenizer
from portkit.checks import NOT_RUN, Check
from portkit.conversion.context import ConversionContext
from portkit.runtime.engine import CONTEXT, Logits, Passages
from portkit.system import worker
from portkit.system.text import read_text
from portkit.system.worker import Worker
from portkit.system.workspace import workspace, write_atomically
from portkit.upstream import quirks
from portkit.verification.chat import Chat
from portkit.verification.expected_tokens import expect_tokens, probe_own_pieces
from portkit.verification.locked_file import LockedFile
from portkit.verification.oracle import Oracle, Settings, TokenProbe, Tokens, Vectors, digest
from portkit.verification.sharing import shared_result
from portkit.verification.thresholds import MAX_KL

if TYPE_CHECKING:
    from portkit.verification import reference_jobs
    from portkit.verification.distance import Distance
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")

P = ParamSpec("P")
T = TypeVar("T")
NO_ORACLE = "This port has no oracle."


def shipped_corpus() -> str:
    return Path(__file__).with_name("corpus.txt").read_text(encoding="utf-8")


@dataclass(frozen=True)
class SourceFacts:
    """What transformers can tell about a source model without loading its weights."""

    settings: Settings
    chats: list[Chat]
    no_reference: str | None  # why transformers can't be expected to run it
    takes_positions: bool
    code: str = ""  # which class is the reference, if the checkpoint names one of its own
    # For a checkpoint without tokenizer.json, `reference.other_tokenizers` gives these.
    tokenizer_json: str | None = None
    probes: Sequence[TokenProbe] = ()
    bos: int | None = None


@dataclass(frozen=True)
class Loader:
    """Holds what a worker needs to load the source."""

    checkpoint: Checkpoint
    adapter: Adapter | None
    scratch: Path
    trust_remote_code: bool


@dataclass(frozen=True)
class SourceModel:
    """Runs the source model in transformers, with its adapter if one was merged or is applied at run time."""

    context: ConversionContext
    adapter: Adapter | None
    facts: SourceFacts
    vocabulary: Vocabulary | None

    @property
    def checkpoint(self) -> Checkpoint:
        source = self.context.source
        config, tolerated = quirks.without_small_difference(source.config)  # which the miniature check has named
        source = source.with_config(config) if tolerated else source
        return replace(source, vocabulary=self.vocabulary) if self.facts.tokenizer_json else source

    @property
    def merged_in_16_bits(self) -> bool:
        """Whether the lossless conversion is itself rounded, because peft merged a large model in its own type."""
        merged = self.context.checkpoint
        return merged is not self.context.source and lossless_type(merged) != "f32"

    @contextmanager
    def results_folder(self) -> Iterator[Path]:
        """Yield a folder for transformers' results. A shared one is locked, so that each result is computed once."""
        shared = self.context.shared
        with FileLock(shared / "lock") if shared else workspace() as private:
            yield shared or cast(Path, private)

    def run(self, job: Callable[Concatenate[Loader, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one of the jobs in `reference_jobs` that load the model."""
        trust = self.context.options.trust_remote_code
        with workspace() as scratch:
            return Worker(trust=trust).run(job, Loader(self.checkpoint, self.adapter, scratch, trust), *args, **kwargs)

    def start(self, name: str, what: str) -> Check | None:
        """Report that `what` is about to run, or return the check `name` as not run if transformers can't run it."""
        if reason := self.facts.no_reference:
            return Check(name, NOT_RUN, detail=reason)
        self.context.reporter.step(f"Running {what} in transformers")
        return None


@dataclass(frozen=True)
class Reference:
    label: str
    corpus: str
    context: int = CONTEXT
    tokens: Tokens | None = None
    settings: Settings | None = None
    vocabulary: Vocabulary | None = None
    quantized: bool = False
    oracle: Oracle | None = None
    original: SourceModel | None = None
    locked: LockedFile | None = None  # beside an oracle
    whole_text: bool = True  # whether the file as it is runs on all of it, since its KL is judged or published

    def for_worker(self) -> "Reference":
        """Return it without the user's reporter, which stays in this process."""
        assert self.original
        context = replace(self.original.context, findings=self.original.context.findings.fresh(), inputs=())
        return replace(self, original=replace(self.original, context=context))

    def max_kl(self, file_type: str) -> float:
        return (MAX_KL | (self.oracle.max_kl if self.oracle else {}))[file_type]

    def distances(self, runs: Sequence[Logits]) -> "list[Distance] | Check":
        """Return each run's distance from the reference's logits, or a check that says why there are none."""
        from portkit.verification.distance import distance, distance_from_oracle

        if self.oracle and self.oracle.logits:
            return [distance_from_oracle(scores, self.oracle.logits) for scores in runs]
        if not self.original:
            return Check("logits", NOT_RUN, detail=NO_ORACLE)
        if isinstance(expected := self.logits([scores.passages for scores in runs]), Check):
            return expected
        shared = self.original.context.shared  # in which a lossless run is measured once
        return [
            shared_result(shared, str(scores.path), partial(distance, scores, list(rows)))
            for scores, rows in zip(runs, expected, strict=True)
        ]

    def logits(self, runs: Sequence[Passages]) -> list[Any] | Check:
        """Return the source's logits for each set of passages, or a check that says why there are none."""
        import numpy as np

        source = self.original
        assert source
        with source.results_folder() as folder:
            paths = [folder / f"{digest([repr(passages)])}.npy" for passages in runs]
            to_run = {path: passages for path, passages in zip(paths, runs, strict=True) if not path.exists()}
            if to_run and (why := source.start("logits", "the source") or source.run(reference_jobs.predict, to_run)):
                return why
            return [np.load(path) for path in paths]

    def vectors(self, request: Vectors) -> list[list[float]] | Check:
        """Return the reference's embeddings or scores for the samples, or a check that says why there are none."""
        if not self.original:
            return request.outputs
        with self.original.results_folder() as folder:
            if not (path := folder / f"{digest([repr(request)])}.json").exists():
                rows = self.original.start("logits", "the source") or self.original.run(reference_jobs.vectors, request)
                if isinstance(rows, Check):
                    return rows
                write_atomically(path, json.dumps(rows))
            return cast(list[list[float]], json.loads(path.read_text()))


def from_oracle(oracle: Oracle, port: str, locked: LockedFile | None = None) -> Reference:
    return Reference(
        f"the oracle of {port} ({oracle.made_with})",
        oracle.logits.corpus if oracle.logits else shipped_corpus(),
        oracle.logits.context if oracle.logits else CONTEXT,
        oracle.tokens,
        oracle.settings,
        quantized=oracle.quantized_source,
        oracle=oracle,
        locked=locked,
    )


def from_source(context: ConversionContext, applied: Adapter | None = None) -> Reference:
    """Return the reference for the context's source. `applied` is an adapter that is applied without merging."""
    checkpoint, options, adapter = context.source, context.options, applied or context.adapter_to_merge
    tokenized, rows = checkpoint, None
    if adapter and not applied:  # a merged model has the fine-tune's tokenizer, and perhaps more rows
        tokenized = with_adapters_tokenizer(checkpoint, adapter)
        rows = vocabulary_rows(tokenized, adapter)
    elif adapter and is_activated(adapter):  # only llama-server waits for aLoRA's invocation tokens
        config = json.dumps(adapter.config | {"alora_invocation_tokens": None})
        adapter = replace(adapter, texts=adapter.texts | {"adapter_config.json": config})

    def read_facts() -> tuple[SourceFacts, Vocabulary | None, Tokens | None]:
        with workspace() as scratch:
            facts = context.worker().run(reference_jobs.source_facts, tokenized, scratch, options.trust_remote_code)
        if not (vocabulary := tokenized.vocabulary):
            return facts, None, None
        if facts.tokenizer_json:
            vocabulary = vocabulary_from(tokenized, tokenized.texts | {"tokenizer.json": facts.tokenizer_json})
        tokens = expect_tokens(replace(tokenized, vocabulary=vocabulary), rows)
        if facts.probes:  # from the format's own library. transformers' tokenizer is kept only for the added tokens.
            update = {"probes": [*facts.probes, *tokens.probes[2:]], "bos": facts.bos}
            return facts, vocabulary, tokens.model_copy(update=update)
        return facts, vocabulary, tokens.model_copy(update={"probes": tokens.probes + probe_own_pieces(vocabulary)})

    facts, vocabulary, tokens = shared_result(context.shared, "facts", read_facts)
    source, is_judged = checkpoint.source, bool(options.device or options.runtime_args) or options.max_kl is not None
    return Reference(
        f"{source.label}{f'@{source.revision}' if source.revision else ''}"
        + (f" + {adapter.source.label}" if adapter else ""),
        read_text(options.corpus) if options.corpus else shipped_corpus(),
        min(CONTEXT, facts.settings.context_length or CONTEXT),
        tokens,
        facts.settings,
        vocabulary,
        bool(quantized_modules(checkpoint)),
        original=SourceModel(context, adapter, facts, vocabulary),
        whole_text=is_judged or context.measures_quality or bool(options.corpus),
    )
