"""Verifies causal and encoder-decoder language models by comparing their next-token distributions."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.checks import FAILED, NOT_RUN, PASSED, Check
from portkit.gguf_file.header import read_header
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Engine, Evaluation, Unsupported
from portkit.verification import thresholds
from portkit.verification.divergence import find_first_divergence
from portkit.verification.f32_copy import f32_copy
from portkit.verification.long_context import plan_long_context
from portkit.verification.reference import Reference
from portkit.verification.tasks.task import Runnable, Subject, Task

if TYPE_CHECKING:
    from portkit.verification.distance import Distance


RANGE_RUNS = ("window", "rope")  # the runs that the range check is made of


@dataclass
class _Run:
    """One comparison with the reference."""

    evaluation: Evaluation
    limit: float
    file: Runnable | None = None  # set if the file is precise enough to locate the first layer that diverges
    room: int = 0  # the minimum context size
    distance: "Distance | None" = None

    @property
    def passed(self) -> bool:
        return self.distance is not None and self.distance.mean_kl <= self.limit


def compare(subject: Subject) -> Iterator[Check]:
    reference = subject.reference
    if subject.engine.lora:
        yield _check_adapter(subject)
    host = subject.engine.on_host()
    runs, skipped = _evaluate_runs(subject, host)
    for name, run in runs.items():
        if not run.evaluation.scores:
            yield Check("range" if name in RANGE_RUNS else name, FAILED, "doesn't run", detail=run.evaluation.failure)
            return
    scores = [run.evaluation.scores for run in runs.values() if run.evaluation.scores]
    if reference.oracle and reference.oracle.logits and scores[0].passages.tokens != reference.oracle.logits.tokens:
        yield Check("logits", FAILED, "other tokens", detail="The runtime splits the oracle's text differently.")
        return
    if isinstance(distances := reference.distances(scores), Check):
        yield distances
        yield from (Check(name, NOT_RUN, detail=distances.reason) for name in ["range"] if reference.original)
        return
    for run, distance in zip(runs.values(), distances, strict=True):
        run.distance = distance
    failed = next((run for run in runs.values() if run.file and not run.passed), None)

    def diagnose(*parts: _Run) -> tuple[str, dict[str, Any]]:
        return _explain_failure(subject, host, failed) if failed and any(run is failed for run in parts) else ("", {})

    yield _check_logits(subject, runs, *diagnose(runs["logits"]))
    if lossless := runs.get("lossless"):
        yield _check_lossless(lossless, *diagnose(lossless))
    elif isinstance(subject.restored, str):
        yield Check("lossless", NOT_RUN, detail=subject.restored)
    if reference.original:
        range_runs = [run for name, run in runs.items() if name in RANGE_RUNS]
        yield _check_range(subject, range_runs, skipped, *diagnose(*range_runs))


def _evaluate_runs(subject: Subject, host: Engine) -> tuple[dict[str, _Run], str | Unsupported]:
    """Run the model for each comparison. Return the runs by name, and a note on what could not be run.

    Only the file under test runs on a device; the other runs are on the host.
    """
    model, reference, options = subject.model, subject.reference, subject.options
    step, evaluation, best = host.runtime.reporter.step, subject.evaluation, Runnable(model.first, subject.file_type)
    if subject.file_type in thresholds.EXPANDED:  # unexpanded, llama.cpp would quantize activations and hide faults
        step("Running it expanded to F32")
        with f32_copy(model, host.scratch) as copy:
            copy.fill(model, model.tensors)
            evaluation = subject.engine.evaluate(copy.path, reference.corpus, reference.context)
    limit = reference.max_kl(subject.file_type) if options.max_kl is None else options.max_kl
    runs = {"logits": _Run(evaluation, limit, best if subject.restored is None else None)}
    if isinstance(subject.restored, Runnable):
        step("Running it with its lossless weights")
        best = subject.restored
        evaluation = host.evaluate(best.path, reference.corpus, reference.context)
        runs["lossless"] = _Run(evaluation, _lossless_limit(best, options.max_kl), best)
    original = reference.original
    if not original or original.facts.no_reference:
        return runs, ""
    try:
        probe = host.probe()
    except Unsupported as error:
        return runs, error
    step("Running it at long range")
    bos, ids = probe.split(model.first, reference.corpus)
    parameters = sum(math.prod(tensor.shape) for _, tensor in model.tensors.values())
    plan, limit = (
        plan_long_context(model, original.facts, parameters, ids, bos, reference.context),
        _lossless_limit(best, options.max_kl),
    )
    exact = best if not isinstance(subject.restored, str) else None
    if plan.long:
        runs["window"] = _Run(probe.run(best.path, plan.long)[0], limit, exact)
    if plan.spread:
        evaluation, answer = probe.run(best.path, plan.spread, room=plan.room)
        limit += thresholds.KL_AT_FAR_POSITIONS * plan.spread.positions[-1] ** 2
        if answer.get("rotated", True):
            runs["rope"] = _Run(evaluation, limit, exact, plan.room)
    return runs, plan.beyond


def _lossless_limit(file: Runnable, max_kl: float | None) -> float:
    """Return the KL limit for the most precise file. --max-kl can loosen it only if that is the file under test."""
    return max(thresholds.MAX_KL[file.grade], max_kl or 0) if file.is_original else thresholds.MAX_KL[file.grade]


def _explain_failure(subject: Subject, host: Engine, run: _Run) -> tuple[str, dict[str, Any]]:
    original, scores, checks = subject.reference.original, run.evaluation.scores, subject.checks
    if not original or checks["tensors"].status == FAILED:
        return "", {}
    assert run.file and scores
    text, figures = find_first_divergence(host, run.file.path, scores.passages, run.room, original)
    differing = [checks[name].detail for name in ("settings", "metadata") if checks[name].status == FAILED]
    return " ".join(
        [text, *(differing[:1] or ["No setting that the file and the config both state differs."])]
    ), figures


def _check_logits(subject: Subject, runs: dict[str, _Run], diagnosis: str, layers: dict[str, Any]) -> Check:
    run, options, distance = runs["logits"], subject.options, runs["logits"].distance
    assert distance
    perplexity = "unknown" if run.evaluation.perplexity is None else f"{run.evaluation.perplexity:,.3f}"
    notes = [
        f"Top-1 agreement {distance.top1_agreement:.1%} over {distance.positions} positions; worst KL "
        f"{distance.worst_kl:.1e} at token {distance.worst_position}; perplexity {perplexity} "
        f"(source {distance.reference_perplexity:,.3f}).",
        diagnosis,
    ]
    proven = "lossless" in runs and runs["lossless"].passed and subject.checks["tensors"].status == PASSED
    # A proven file's KL only measures quantization loss, unless a device or flag may be at fault or --max-kl is set.
    report_only = proven and not options.device and not options.runtime_args and options.max_kl is None
    if subject.file_type in thresholds.EXPANDED:
        notes.append("Measured after expanding the file to F32.")
    elif subject.reference.oracle and thresholds.shows_only_gross_faults(subject.file_type):
        notes.append("Against an oracle, a quantized file shows only gross faults. --source compares every tensor.")
    figures = asdict(distance) | {"perplexity": run.evaluation.perplexity, "max_kl": run.limit} | layers
    threshold = "none: its quality" if report_only else f"mean KL {run.limit:g}"
    status = PASSED if report_only or run.passed else FAILED
    return Check("logits", status, f"mean KL {distance.mean_kl:.1e}", threshold, " ".join(filter(None, notes)), figures)


def _check_lossless(run: _Run, diagnosis: str, layers: dict[str, Any]) -> Check:
    assert run.distance
    figure, figures = (f"mean KL {run.distance.mean_kl:.1e}", asdict(run.distance) | {"max_kl": run.limit} | layers)
    detail = (
        "" if run.passed else f"Even with its weights unquantized, this is not the source model. {diagnosis}".strip()
    )
    return Check("lossless", PASSED if run.passed else FAILED, figure, f"mean KL {run.limit:g}", detail, figures)


def _check_range(
    subject: Subject, runs: list[_Run], skipped: str | Unsupported, diagnosis: str, layers: dict[str, Any]
) -> Check:
    if isinstance(skipped, Unsupported):
        return Check("range", NOT_RUN, detail=str(skipped))
    figures: dict[str, Any] = {"tokens": subject.reference.context, "position": subject.reference.context - 1}
    faults = []
    for run in runs:
        assert run.evaluation.scores and run.distance
        passages, kl = run.evaluation.scores.passages, run.distance.mean_kl
        if passages.positions:
            figures |= {"position": passages.positions[-1], "rope_mean_kl": kl}
        else:
            figures |= {"tokens": (length := len(passages.tokens[0])), "position": length - 1, "window_mean_kl": kl}
        at = (
            f"with positions up to {figures['position']:,}"
            if passages.positions
            else f"after {figures['tokens']:,} tokens"
        )
        faults += [] if run.passed else [f"The mean KL is {kl:.1e} {at}."]
    figure = f"{figures['tokens']:,} tokens" + f", rope to position {figures['position']:,}" * (
        "rope_mean_kl" in figures
    )
    threshold = f"mean KL {max(run.limit for run in runs):.1g}" if runs else ""
    detail = " ".join(filter(None, (*faults, diagnosis, skipped)))
    return Check("range", FAILED if faults else PASSED, figure, threshold, detail, figures | layers)


def _check_adapter(subject: Subject) -> Check:
    from portkit.runtime.metrics import each_passage
    from portkit.verification.distance import distance

    engine, reference = replace(subject.engine, lora=None), subject.reference
    trained, lora = reference.original and reference.original.adapter, subject.engine.lora
    assert trained and lora
    expected = trained.config.get("alora_invocation_tokens") or []
    if (stored := list(read_header(lora).metadata.get("adapter.alora.invocation_tokens", []))) != expected:
        return Check(
            "adapter", FAILED, detail=f"Its aLoRA invocation tokens are {stored}, and the source's {expected}."
        )
    base_run = engine.evaluate(subject.model.first, reference.corpus, reference.context)
    if not base_run.scores:
        return Check("adapter", FAILED, detail=f"The base doesn't run alone: {base_run.failure}")
    assert subject.evaluation.scores
    change = distance(subject.evaluation.scores, list(each_passage(base_run.scores))).mean_kl
    changed = change > thresholds.LEAST_CHANGE
    detail = "The adapter changes the output." if changed else "The adapter doesn't change the output."
    if expected:
        detail += " It was compared as switched on. llama-server does that after its invocation, and llama-cli always."
    figure, limit = f"mean KL {change:.1e} from the base", f"above {thresholds.LEAST_CHANGE:g}"
    return Check("adapter", PASSED if changed else FAILED, figure, limit, detail, {"mean_kl_from_base": change})


def evaluate(engine: Engine, gguf: Path, model: GgufModel, reference: Reference) -> Evaluation:
    if any(name.startswith("dec.") for name in model.tensors):  # llama-perplexity runs no encoder
        engine = engine.probe()
    return engine.evaluate(gguf, reference.corpus, reference.context)


TASK = Task(fits=lambda *_: True, run=evaluate, compare=compare, chats=True)
