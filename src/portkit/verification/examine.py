"""Puts one GGUF through every check."""

from dataclasses import replace
from pathlib import Path

from portkit.errors import PortkitError, some
from portkit.findings import FAILED, NOT_RUN, PASSED
from portkit.gguf_file.header import Header, read_header, shards
from portkit.gguf_file.scan import scan
from portkit.intake.port import Published
from portkit.system.machine import file_sha256
from portkit.system.workspace import workspace
from portkit.upstream.runtime import load_failure
from portkit.verification import thresholds
from portkit.verification.device import check_device
from portkit.verification.evaluation import Evaluation, Trial, evaluate, published_perplexity
from portkit.verification.report import Check, Report
from portkit.verification.settings import check_settings
from portkit.verification.standards import Standard
from portkit.verification.tasks import task_of
from portkit.verification.tasks.task import Subject
from portkit.verification.tokens import check_tokens, specials


def examine(gguf: Path, trial: Trial, standard: Standard, published: Published | None = None) -> Report:
    with workspace() as scratch:
        examination = _Examination(gguf, trial, standard, scratch)
        checks = {check.name: check for check in examination.run()}
        wanted = ["loads", "tokens", "settings", "logits"]
        wanted += ["adapter"] * bool(trial.lora) + ["device"] * bool(trial.device)
        results = [checks.get(name) or Check(name, NOT_RUN, detail="The file did not run.") for name in wanted]
        if published and trial.corpus and checks["loads"].status != FAILED:
            results.append(_check_published(examination.gguf, trial, published))
    return Report(
        gguf.name,
        examination.hashes,
        examination.file_type,
        standard.label,
        trial.runtime.version(),
        trial.device or "CPU",
        tuple(results),
    )


class _Examination:
    def __init__(self, gguf: Path, trial: Trial, standard: Standard, scratch: Path) -> None:
        self.files, self.trial, self.standard, self.scratch = shards(gguf), trial, standard, scratch
        self.gguf = self.files[0]
        self.hashes: dict[str, str] = {}
        self.file_type = "unknown"

    def run(self) -> list[Check]:
        trial, standard, step = self.trial, self.standard, self.trial.runtime.reporter.step
        step(f"Reading {self.gguf.name}")
        try:
            header, not_finite = self._read()
        except PortkitError as error:
            return [Check("loads", FAILED, "damaged", "loads, all finite", str(error))]
        checks = [check_settings(header, standard.settings)] if standard.settings else []
        checks += [
            Check(name, NOT_RUN, detail="This port has no oracle.")
            for name in ("tokens", "settings")
            if not standard.settings
        ]
        task = task_of(header)
        step("Running it in llama.cpp")
        evaluation = evaluate(trial, self.gguf, standard.corpus, standard.context, self.scratch, "file", not task.runs)
        if trial.device:
            checks.append(check_device(trial.device, evaluation.log))
            if checks[-1].figure == "missing":
                return [*checks, Check("loads", NOT_RUN, detail="The device is missing.")]
        checks.append(loads := _check_loads(evaluation, not_finite, not task.runs))
        step("Comparing tokens")
        try:
            found = specials(trial.runtime, self.gguf, self.scratch)
            if standard.tokens:
                arguments = (header, found, standard.tokens, standard.vocabulary, self.scratch)
                checks.append(check_tokens(trial.runtime, self.gguf, *arguments))
        except PortkitError as error:
            return [*checks, Check("tokens", FAILED if evaluation.loaded else NOT_RUN, detail=str(error))]
        if loads.status == FAILED:
            return checks
        subject = Subject(self.gguf, self.file_type, evaluation, found.bos, trial, standard, self.scratch)
        return [*checks, *task.compare(subject)]

    def _read(self) -> tuple[Header, list[str]]:
        files = [*self.files, *([self.trial.lora] if self.trial.lora else [])]
        try:
            headers = [read_header(file) for file in files]
        except PortkitError:
            self.hashes = {file.name: file_sha256(file) for file in files if file.is_file()}
            raise
        scans = [scan(file) for file in files]
        self.hashes = {file.name: found.sha256 for file, found in zip(files, scans, strict=True)}
        tensors = tuple(tensor for header in headers for tensor in header.tensors)
        # A device has to run the file as it is.
        self.file_type = thresholds.file_type(tensors, self.standard.quantized and not self.trial.device)
        return replace(headers[0], tensors=tensors), [tensor.name for found in scans for tensor in found.not_finite]


def _check_loads(evaluation: Evaluation, not_finite: list[str], encoder: bool) -> Check:
    def result(status: str, figure: str, detail: str = "") -> Check:
        return Check("loads", status, figure, "loads, all finite", detail)

    if not evaluation.loaded:
        return result(FAILED, "doesn't load", load_failure(evaluation.log))
    if not_finite:
        return result(FAILED, "not finite", f"NaN or Inf in {some(not_finite)}.")
    if encoder:
        return result(PASSED, "loads, weights finite", "An encoder's outputs were not computed.")
    if not evaluation.dump_path:
        return result(FAILED, "doesn't run", load_failure(evaluation.log))
    return (
        result(PASSED, "loads, all finite")
        if evaluation.dump().finite
        else result(FAILED, "not finite", "NaN or Inf in the output.")
    )


def _check_published(gguf: Path, trial: Trial, published: Published) -> Check:
    assert trial.corpus
    threshold = f"{published.perplexity} ± {published.tolerance:.1%}"
    if (actual := file_sha256(trial.corpus)) != published.corpus_sha256:
        detail = f"The published figure is for the corpus with sha256 {published.corpus_sha256}; this one has {actual}."
        return Check("perplexity", NOT_RUN, "", threshold, detail)
    measured = published_perplexity(trial, gguf)
    figures = {"measured": measured, "published": published.perplexity, "tolerance": published.tolerance}
    if measured is None:
        detail = "llama-perplexity printed no figure. --verbose shows its log."
        return Check("perplexity", FAILED, "unknown", threshold, detail, figures)
    status = PASSED if abs(measured / published.perplexity - 1) <= published.tolerance else FAILED
    return Check("perplexity", status, str(measured), threshold, f"Published by {published.by}.", figures)
