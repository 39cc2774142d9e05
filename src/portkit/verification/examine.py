"""Puts one GGUF through every check."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from portkit.errors import ConversionError, OutOfResources, PortkitError, some
from portkit.findings import FAILED, NOT_RUN, PASSED
from portkit.gguf_file.header import GgufTensor, read_header, shards
from portkit.gguf_file.model import Model
from portkit.gguf_file.scan import scan
from portkit.intake.port import Published
from portkit.system.machine import file_sha256
from portkit.system.workspace import workspace
from portkit.upstream.build import PROBE
from portkit.verification import tensors, thresholds
from portkit.verification.chat import check_chat
from portkit.verification.device import check_device
from portkit.verification.evaluation import Engine, Evaluation, Trial
from portkit.verification.expectations import with_odd_tokens
from portkit.verification.probe import Probe
from portkit.verification.report import Check, Report
from portkit.verification.settings import check_settings
from portkit.verification.standards import NO_ORACLE, Standard
from portkit.verification.tasks import task_of
from portkit.verification.tasks.task import Runnable, Subject, Task
from portkit.verification.tasks.vision import check_projector
from portkit.verification.tokens import check_tokens
from portkit.verification.widened import widened

MOST_HASHED_IF_DAMAGED = 2**28  # bytes
ORDER = (
    "loads",
    "tokens",
    "settings",
    "metadata",
    "tensors",
    "lossless",
    "logits",
    "range",
    "chat",
    "adapter",
    "device",
)


def open_engine(trial: Trial, scratch: Path) -> Engine:
    from portkit.verification.tools import Tools

    return (Probe if (trial.runtime.folder / PROBE).exists() else Tools)(trial, scratch)


def examine(gguf: Path, trial: Trial, standard: Standard, published: Published | None = None) -> Report:
    with workspace() as scratch, ExitStack() as stack:
        examination = _Examination(gguf, open_engine(trial, scratch), standard, stack)
        checks = examination.checks
        for check in examination.run():
            checks[check.name] = check
        wanted = ["loads", "tokens", "settings", "logits", *["metadata", "tensors"] * bool(standard.original)]
        for name in wanted + ["adapter"] * bool(trial.lora) + ["device"] * bool(trial.device):
            checks.setdefault(name, Check(name, NOT_RUN, detail="The file did not run."))
        results = [checks[name] for name in ORDER if name in checks]
        if trial.projector and checks["loads"].status != FAILED:
            results += check_projector(
                shards(gguf)[0], trial.projector, trial.runtime, standard, scratch, examination.hashes
            )
        if published and trial.corpus and checks["loads"].status != FAILED:
            results.append(_check_published(shards(gguf)[0], examination.engine, published))
    file_type, version = examination.file_type, trial.runtime.version()
    return Report(
        gguf.name, examination.hashes, file_type, standard.label, version, trial.device or "CPU", tuple(results)
    )


class _Examination:
    def __init__(self, gguf: Path, engine: Engine, standard: Standard, stack: ExitStack) -> None:
        self.gguf, self.engine, self.standard, self.stack = gguf, engine, standard, stack
        self.checks: dict[str, Check] = {}  # the caller enters each as it comes
        self.hashes: dict[str, str] = {}
        self.file_type = "unknown"
        self.adapted: tuple[GgufTensor, ...] = ()  # the tensors of --lora
        self.restored: Runnable | str | None = None

    def run(self) -> Iterator[Check]:
        engine, standard, trial = self.engine, self.standard, self.engine.trial
        step = trial.runtime.reporter.step
        step(f"Reading {self.gguf.name}")
        try:
            model, not_finite = self._read()
        except PortkitError as error:
            yield Check("loads", FAILED, "damaged", "loads, all finite", str(error))
            return
        task = task_of(model, standard, engine)
        step("Running it in llama.cpp")
        evaluation = task.run(engine, model.first, model, standard) if task.run else engine.load(model.first)
        if standard.settings:
            yield check_settings(model.header, standard.settings, evaluation.window)
        else:
            yield from (Check(name, NOT_RUN, detail=NO_ORACLE) for name in ("tokens", "settings"))
        if trial.device:
            yield check_device(trial.device, evaluation.log)
            if self.checks["device"].figure == "missing":
                yield Check("loads", NOT_RUN, detail="The device is missing.")
                return
        yield _check_loads(evaluation, not_finite, task)
        step("Comparing tokens")
        try:
            yield from self._check_text(model, task)
        except OutOfResources:
            raise
        except ConversionError as error:
            yield Check("tokens", FAILED if evaluation.loaded else NOT_RUN, detail=str(error))
            return
        if self.checks["loads"].status != FAILED:
            yield from self._check_against_lossless(model, task)
            yield from task.compare(
                Subject(model, self.file_type, evaluation, engine, standard, self.checks, self.restored)
            )

    def _read(self) -> tuple[Model, list[str]]:
        trial = self.engine.trial
        files = [*shards(self.gguf), *([trial.lora] if trial.lora else [])]
        try:
            model = Model.read(self.gguf)
            self.adapted = read_header(trial.lora).tensors if trial.lora else ()
        except PortkitError:
            small = (file for file in files if file.is_file() and file.stat().st_size <= MOST_HASHED_IF_DAMAGED)
            self.hashes = {file.name: file_sha256(file) for file in small}
            raise
        scans = [scan(file) for file in files]
        self.hashes = {file.name: found.sha256 for file, found in zip(files, scans, strict=True)}
        stored = [*(tensor for _, tensor in model.tensors.values()), *self.adapted]
        # A device has to run the file as it is.
        self.file_type = thresholds.file_type(stored, self.standard.quantized and not trial.device)
        return model, [tensor.name for found in scans for tensor in found.not_finite]

    def _check_text(self, model: Model, task: Task) -> Iterator[Check]:
        expected, vocabulary, original = self.standard.tokens, self.standard.vocabulary, self.standard.original
        if not expected:
            return
        expected = with_odd_tokens(expected, vocabulary, model.header.metadata) if vocabulary else expected
        specials, split = self.engine.tokenize(model.first, [probe.text for probe in expected.probes])
        yield check_tokens(model.header, specials, split, expected, vocabulary)
        if original and vocabulary and task.chats:
            yield check_chat(self.engine, model, specials, vocabulary, original.outline.chats)

    def _check_against_lossless(self, model: Model, task: Task) -> Iterator[Check]:
        """It leaves `restored`, if the file is too coarse for its own outputs to prove the model."""
        if not (original := self.standard.original):
            return
        self.engine.trial.runtime.reporter.step("Converting the source losslessly")
        copy, coarse = None, any(tensor.type != "F32" for _, tensor in model.tensors.values())
        if coarse and task.run and not original.outline.no_reference:
            try:
                copy = self.stack.enter_context(widened(model, self.engine.scratch))
            except ConversionError as error:
                self.restored = f"The lossless model fits neither in memory nor in TMPDIR. {error}"
        try:
            found = tensors.compare(model, original.lossless, copy)
        except OutOfResources:
            raise
        except PortkitError as error:
            reason = f"The source can't be converted to compare with. {error}"
            self.restored = reason if copy else self.restored
            yield from (Check(name, NOT_RUN, detail=reason) for name in ("metadata", "tensors"))
            return
        yield tensors.check_metadata(model, found)
        yield tensors.check_tensors(model, found)
        if copy:
            apart = {name: tensor for name, (_, tensor) in model.tensors.items() if name not in found.compared}
            copy.fill(model, apart)
            held = [*found.compared.values(), *apart.values(), *self.adapted]
            held += [replace(held[0], type="BF16")] * original.lossless.rounded
            self.restored = Runnable(copy.path, thresholds.file_type(held, self.standard.quantized), is_original=False)


def _check_loads(evaluation: Evaluation, not_finite: list[str], task: Task) -> Check:
    from portkit.verification.distance import is_finite

    def result(status: str, figure: str, detail: str = "") -> Check:
        return Check("loads", status, figure, "loads, all finite", detail)

    if not evaluation.loaded:
        return result(FAILED, "doesn't load", evaluation.failure)
    if not_finite:
        return result(FAILED, "not finite", f"NaN or Inf in {some(not_finite)}.")
    if not task.run:
        return result(PASSED, "loads, weights finite", "An encoder's outputs were not computed.")
    if not evaluation.scores and not evaluation.vectors:
        return result(FAILED, "doesn't run", evaluation.failure)
    values = (value for vector in evaluation.vectors or () for value in vector)
    if not (is_finite(evaluation.scores) if evaluation.scores else all(map(math.isfinite, values))):
        return result(FAILED, "not finite", "NaN or Inf in the output.")
    return result(PASSED, "loads, all finite")


def _check_published(gguf: Path, engine: Engine, published: Published) -> Check:
    """Measured as the leaderboard does: on four chunks of 128, with the runtime's default cache and attention."""
    corpus = engine.trial.corpus
    assert corpus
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
