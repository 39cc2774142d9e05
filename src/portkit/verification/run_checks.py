"""Runs every verification check on one GGUF."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from portkit.checks import CHECKS, FAILED, NOT_RUN, PASSED, Check
from portkit.conversion.port import Published
from portkit.errors import ConversionError, OutOfResources, PortkitError, list_some
from portkit.gguf_file.header import GgufTensor, Header, read_header, shards
from portkit.gguf_file.model import GgufModel
from portkit.gguf_file.scan import scan
from portkit.options import Options
from portkit.runtime.binaries import Runtime
from portkit.runtime.engine import Engine, Evaluation, Unsupported, is_device_missing
from portkit.system.machine import file_sha256, usable_memory
from portkit.system.workspace import workspace
from portkit.verification import tensors, thresholds
from portkit.verification.chat import check_chat
from portkit.verification.device import check_device
from portkit.verification.expected_tokens import with_odd_tokens
from portkit.verification.lossless_pass import LosslessPass, PassResult, is_lossy
from portkit.verification.reference import NO_ORACLE, Reference
from portkit.verification.report import NEED_WEIGHTS, Report
from portkit.verification.settings import check_settings
from portkit.verification.tasks import load_only, task_of
from portkit.verification.tasks.task import ExactRuns, Lossless, Subject, Task
from portkit.verification.tasks.vision import check_projector
from portkit.verification.tokens import NO_TOKENIZER, check_tokens

MOST_HASHED_IF_DAMAGED = 2**28  # bytes
MOST_LOADED = 2**28  # bytes of weights; llama.cpp reads a larger file's as it needs them


def verify_file(
    gguf: Path,
    runtime: Runtime,
    reference: Reference,
    options: Options,
    *,
    lora: Path | None = None,
    projector: Path | None = None,
    published: Published | None = None,
    as_written: PassResult | None = None,
) -> Report:
    """Run every check that applies to a GGUF, with any adapter on top of it, and to its projector.

    `as_written` is the result of `lossless_pass`, if that was made while the file was written.
    """
    with workspace() as scratch:
        engine = runtime.engine(scratch, options.device, lora, options.runtime_args)
        verifier = _Verifier(gguf, engine, reference, options, as_written)
        checks, first = verifier.checks, shards(gguf)[0]
        for check in verifier.run():
            checks[check.name] = check
        required = ["loads", "tokens", "settings", "logits", *["metadata", "tensors"] * bool(reference.original)]
        for name in required + ["adapter"] * bool(lora) + ["device"] * bool(options.device):
            checks.setdefault(name, Check(name, NOT_RUN, detail="The file did not run."))
        if projector and checks["loads"].status != FAILED:
            projector_checks = check_projector(first, projector, runtime, reference, scratch, verifier.hashes)
            checks |= {check.name: check for check in projector_checks}
        if published and options.corpus and checks["loads"].status != FAILED:
            checks["perplexity"] = _check_published(first, engine, options.corpus, published)
    results, device = tuple(checks[name] for name in CHECKS if name in checks), options.device or "CPU"
    return Report(gguf.name, verifier.hashes, verifier.file_type, reference.label, runtime.version(), device, results)


def verify_vocabulary(gguf: Path, runtime: Runtime, reference: Reference, options: Options) -> Report:
    """Run the checks of the tokenizer, on a file that holds nothing else."""
    with workspace() as scratch:
        verifier = _Verifier(gguf, runtime.engine(scratch), reference, options, None)
        checks = tuple(verifier.check_text(GgufModel.read(gguf), chats=True))
    return Report(
        gguf.name, {gguf.name: file_sha256(gguf)}, "vocabulary", reference.label, runtime.version(), "CPU", checks
    )


def verify_header(model: GgufModel, runtime: Runtime, reference: Reference, expected: Header) -> Report:
    """Run the checks that need no weights. `expected` is the header that the source converts to."""
    assert reference.settings
    assert reference.original
    with workspace() as scratch:
        engine = runtime.engine(scratch)
        loading = engine.probe().load_header(model.first)
        checks = [check_header_loads(loading), check_settings(model.header, reference.settings, loading.window)]
        verifier = _Verifier(model.first, engine, reference, Options(), None)
        try:
            checks += verifier.check_text(model, task_of(model, reference).chats)
        except OutOfResources:
            raise
        except ConversionError as error:
            checks.append(Check("tokens", FAILED, detail=str(error)))
    checks.append(tensors.check_metadata(model, tensors.Comparison(expected.metadata)))
    checks += filter(None, [tensors.check_presence(model, expected, reference.original.context.checkpoint)])
    left_out = [name for name in NEED_WEIGHTS if name not in (check.name for check in checks)]
    checks += [Check(name, NOT_RUN, detail="Left out by --header-only.") for name in left_out]
    results = tuple(sorted(checks, key=lambda check: list(CHECKS).index(check.name)))
    file_type = thresholds.file_type((tensor for _, tensor in model.tensors.values()), reference.quantized)
    facts = (model.first.name, dict[str, str](), file_type, reference.label, runtime.version(), "CPU", results)
    return Report(*facts, header_only=True, caveat="in its header only: tensors and outputs weren't compared")


def check_header_loads(loading: Evaluation) -> Check:
    return Check(
        "loads",
        PASSED if loading.loaded else FAILED,
        "loads" if loading.loaded else "doesn't load",
        "loads",
        loading.failure,
    )


def paged_if_large(engine: Engine, model: GgufModel) -> Engine:
    return replace(engine, paged=model.weight_bytes > min(MOST_LOADED, usable_memory()))


def lossless_pass(engine: Engine, reference: Reference) -> LosslessPass:
    """Return the pass that compares a file with the reference's source, and runs the lossless model."""
    assert reference.original
    job = None if reference.original.facts.no_reference else partial(_run_exactly, reference=reference.for_worker())
    return LosslessPass(engine.on_host(), job, reference.original.context.shared)


def _run_exactly(engine: Engine, model: GgufModel, reference: Reference) -> ExactRuns | None:
    task = task_of(model, reference)
    try:
        return task.run_exactly(engine, model, reference) if task.run_exactly else None
    except Unsupported as error:
        return ExactRuns({}, error)


class _Verifier:
    def __init__(
        self, gguf: Path, engine: Engine, reference: Reference, options: Options, as_written: PassResult | None
    ) -> None:
        self.options = options
        self.gguf, self.engine, self.reference, self.as_written = gguf, engine, reference, as_written
        self.checks: dict[str, Check] = {}  # the caller adds each check as `run` yields it
        self.hashes: dict[str, str] = {}
        self.file_type = "unknown"
        self.adapted: tuple[GgufTensor, ...] = ()  # the tensors of --lora
        self.lossless: Lossless | str | None = None

    def run(self) -> Iterator[Check]:
        engine, reference = self.engine, self.reference
        step = engine.runtime.reporter.step
        step(f"Reading {self.gguf.name}")
        try:
            model, not_finite = self._read()
        except PortkitError as error:
            yield Check("loads", FAILED, "damaged", "loads, all finite", str(error))
            return
        if reference.original and reference.original.facts.code:
            yield Check("code", PASSED, detail=reference.original.facts.code)
        task, engine = task_of(model, reference), paged_if_large(engine, model)
        step("Running it in llama.cpp")
        try:
            evaluation = task.run(engine, model, reference) if task.run else engine.load(model.first)
        except Unsupported as error:
            task, evaluation = load_only.with_reason(str(error)), engine.load(model.first)
        if reference.settings:
            yield check_settings(model.header, reference.settings, evaluation.window)
        else:
            yield from (Check(name, NOT_RUN, detail=NO_ORACLE) for name in ("tokens", "settings"))
        if engine.device:
            yield check_device(engine.device, evaluation.log)
            if is_device_missing(evaluation.log):
                yield Check("loads", NOT_RUN, detail="The device is missing.")
                return
        yield _check_loads(evaluation, not_finite, task)
        step("Comparing tokens")
        try:
            yield from self.check_text(model, task.chats)
        except OutOfResources:
            raise
        except ConversionError as error:
            yield Check("tokens", FAILED if evaluation.loaded else NOT_RUN, detail=str(error))
            return
        if self.checks["loads"].status != FAILED:
            yield from self._check_against_lossless(model, task)
            yield from self._check_against_lock(model)
            yield from task.compare(
                Subject(model, self.file_type, evaluation, self.options, engine, reference, self.checks, self.lossless)
            )

    def _read(self) -> tuple[GgufModel, list[str]]:
        engine = self.engine
        files = [*shards(self.gguf), *([engine.lora] if engine.lora else [])]
        try:
            model = GgufModel.read(self.gguf)
            self.adapted = read_header(engine.lora).tensors if engine.lora else ()
        except PortkitError:
            small = (file for file in files if file.is_file() and file.stat().st_size <= MOST_HASHED_IF_DAMAGED)
            self.hashes = {file.name: file_sha256(file) for file in small}
            raise
        scans = [scan(file) for file in files]
        self.hashes = {file.name: scanned.sha256 for file, scanned in zip(files, scans, strict=True)}
        stored = [*(tensor for _, tensor in model.tensors.values()), *self.adapted]
        # A device has to run the file as it is.
        self.file_type = thresholds.file_type(stored, self.reference.quantized and not engine.device)
        return model, [tensor.name for scanned in scans for tensor in scanned.not_finite]

    def check_text(self, model: GgufModel, chats: bool) -> Iterator[Check]:
        expected, vocabulary, original = self.reference.tokens, self.reference.vocabulary, self.reference.original
        if not expected:
            yield from [Check("tokens", NOT_RUN, detail=NO_TOKENIZER)] * bool(original)
            return
        expected = with_odd_tokens(expected, vocabulary, model.header.metadata) if vocabulary else expected
        specials, runtime_ids = self.engine.tokenize(model.first, [probe.text for probe in expected.probes])
        yield check_tokens(model.header, specials, runtime_ids, expected, vocabulary)
        if original and vocabulary and chats:
            try:
                yield check_chat(self.engine, model, specials, vocabulary, original.facts.chats)
            except Unsupported as error:
                yield Check("chat", NOT_RUN, detail=str(error))

    def _check_against_lock(self, model: GgufModel) -> Iterator[Check]:
        if not (locked := self.reference.locked) or not thresholds.shows_only_gross_faults(self.file_type):
            return
        yield from locked.compare(model)
        options = self.options
        if options.max_kl is None and not options.device and not options.runtime_args:
            self.options = replace(options, max_kl=locked.max_kl(self.checks["tensors"]))

    def _check_against_lossless(self, model: GgufModel, task: Task) -> Iterator[Check]:
        """Yield the metadata and tensors checks. Set `lossless` if the file is too lossy to verify by its outputs."""
        if not (original := self.reference.original):
            return
        first_pass = lossless_pass(self.engine, self.reference)
        try:
            if not (result := self.as_written):
                self.engine.runtime.reporter.step("Converting the source losslessly")
                result = first_pass.run(model, original.context)
        except OutOfResources:
            raise
        except PortkitError as error:
            reason = f"The source can't be converted to compare with. {error}"
            self.lossless = reason if task.run and first_pass.job and is_lossy(model) else None
            yield from (Check(name, NOT_RUN, detail=reason) for name in ("metadata", "tensors"))
            return
        yield tensors.check_metadata(model, result.comparison)
        yield tensors.check_tensors(model, result.comparison)
        if result.error:
            yield Check("lossless", FAILED, "doesn't run", detail=f"Unexpected {result.error} Please report it.")
        if not task.run or not result.outputs:
            return
        if "lossless" not in result.outputs.evaluations:
            self.lossless = str(result.outputs.skipped)
            return
        stored = [
            *(result.comparison.compared.get(name, own) for name, (_, own) in model.tensors.items()),
            *self.adapted,
        ]
        stored += [replace(stored[0], type="BF16")] * original.merged_in_16_bits
        self.lossless = Lossless(
            thresholds.file_type(stored, self.reference.quantized),
            result.outputs,
            lambda job: LosslessPass(first_pass.engine, job).run(model, original.context).outputs,
        )


def _check_loads(evaluation: Evaluation, not_finite: list[str], task: Task) -> Check:
    from portkit.runtime.metrics import are_finite

    def result(status: str, figure: str, detail: str = "") -> Check:
        return Check("loads", status, figure, "loads, all finite", detail)

    if not evaluation.loaded:
        return result(FAILED, "doesn't load", evaluation.failure)
    if not_finite:
        return result(FAILED, "not finite", f"NaN or Inf in {list_some(not_finite)}.")
    if not task.run:
        return result(PASSED, "loads, weights finite", "An encoder's outputs were not computed.")
    if not evaluation.scores and not evaluation.vectors:
        return result(FAILED, "doesn't run", evaluation.failure)
    values = (value for vector in evaluation.vectors or () for value in vector)
    if not (are_finite(evaluation.scores) if evaluation.scores else all(map(math.isfinite, values))):
        return result(FAILED, "not finite", "NaN or Inf in the output.")
    return result(PASSED, "loads, all finite")


def _check_published(gguf: Path, engine: Engine, corpus: Path, published: Published) -> Check:
    """Check perplexity as the leaderboard measures it: on four chunks of 128, with default KV cache and attention."""
    threshold = f"{published.perplexity} ± {published.tolerance:.1%}"
    if (actual := file_sha256(corpus)) != published.corpus_sha256:
        detail = f"The published figure is for the corpus with sha256 {published.corpus_sha256}; this one has {actual}."
        return Check("perplexity", NOT_RUN, "", threshold, detail)
    measured = engine.evaluate(gguf, corpus.read_bytes().decode(errors="replace"), 128, exact=False).perplexity
    figures = {"measured": measured, "published": published.perplexity, "tolerance": published.tolerance}
    if measured is None:
        return Check("perplexity", FAILED, "unknown", threshold, "The runtime gave no figure. See --verbose.", figures)
    status = PASSED if abs(measured / published.perplexity - 1) <= published.tolerance else FAILED
    return Check("perplexity", status, str(measured), threshold, f"Published by {published.by}.", figures)
