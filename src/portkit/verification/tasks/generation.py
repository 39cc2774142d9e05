"""Verifies causal and encoder-decoder language models by comparing their next-token distributions."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from portkit.checks import FAILED, NOT_RUN, PASSED, Check
from portkit.errors import ConversionError, OutOfResources
from portkit.gguf_file.header import read_header
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import CHUNKS, Engine, Evaluation, Passages, Unsupported, corpus_too_short
from portkit.verification import thresholds
from portkit.verification.divergence import find_first_divergence
from portkit.verification.long_context import plan_long_context
from portkit.verification.reference import Reference
from portkit.verification.tasks.task import ExactRuns, Lossless, Subject, Task
from portkit.verification.text_size import text_size

if TYPE_CHECKING:
    from portkit.verification.distance import Distance


RANGE_RUNS = ("window", "rope")  # the runs that the range check is made of


@dataclass
class _Run:
    """One comparison with the reference."""

    evaluation: Evaluation
    limit: float
    is_exact: bool = False  # whether it is precise enough to locate the first layer that diverges
    distance: "Distance | None" = None

    @property
    def passed(self) -> bool:
        if not (distance := self.distance) or not (scores := self.evaluation.scores):
            return False
        few_outliers = scores.passages.positions and distance.median_kl <= thresholds.FAR_MEDIAN * self.limit
        return distance.mean_kl <= self.limit * (thresholds.FAR_MEAN if few_outliers else 1)


def compare(subject: Subject) -> Iterator[Check]:
    reference = subject.reference
    if subject.engine.lora:
        yield _check_adapter(subject)
    runs, skipped = _collect_runs(subject)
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
    failed = next((run for run in runs.values() if run.is_exact and not run.passed), None)

    def diagnose(*parts: _Run) -> tuple[str, dict[str, Any]]:
        return _explain_failure(subject, failed) if failed and any(run is failed for run in parts) else ("", {})

    yield _check_logits(subject, runs, *diagnose(runs["logits"]))
    if lossless := runs.get("lossless"):
        yield _check_lossless(lossless, *diagnose(lossless))
    elif isinstance(subject.lossless, str):
        yield Check("lossless", NOT_RUN, detail=subject.lossless)
    if reference.original:
        range_runs = [run for name, run in runs.items() if name in RANGE_RUNS]
        yield _check_range(subject, range_runs, skipped, *diagnose(*range_runs))


def run_exactly(engine: Engine, model: GgufModel, reference: Reference) -> ExactRuns:
    """Run the long-range passages, and if the engine has lossless weights the usual ones too."""
    assert reference.original
    length, count = text_size(model, reference.context)
    try:
        probe = engine.probe()
    except Unsupported as error:
        usual = engine.feed and engine.evaluate(model.first, reference.corpus, length, chunks=count)
        return ExactRuns({"lossless": usual} if usual else {}, error)
    try:
        bos, ids = probe.split(model.first, reference.corpus)
    except OutOfResources:
        raise
    except ConversionError as error:  # the file as it is will fail too, and say why
        return ExactRuns({}, str(error))
    if len(ids) < 2 * length:
        raise corpus_too_short(length)
    plan = plan_long_context(model, reference.original.facts, ids, near := Passages.cut(ids, bos, length, count))
    named = {"lossless": near if engine.feed else None, "window": plan.long, "rope": plan.spread}
    texts = {name: passages for name, passages in named.items() if passages}
    results = probe.run_all(model.first, list(texts.values())) if texts else []
    return ExactRuns({name: evaluation for name, (evaluation, _) in zip(texts, results, strict=True)}, plan.beyond)


def _collect_runs(subject: Subject) -> tuple[dict[str, _Run], str | Unsupported]:
    """Return each comparison's run by name, and a note on what could not be run.

    Only the file under test runs on a device; the other runs are on the host.
    """
    model, reference, lossless, max_kl = subject.model, subject.reference, subject.lossless, subject.options.max_kl
    step, evaluation = subject.engine.runtime.reporter.step, subject.evaluation
    if subject.file_type in thresholds.EXPANDED:  # unexpanded, llama.cpp would quantize activations and hide faults
        step("Running it expanded to F32")
        evaluation = evaluate(subject.engine.in_f32(), model, reference)
    runs = {"logits": _Run(evaluation, reference.max_kl(subject.file_type) if max_kl is None else max_kl, not lossless)}
    if isinstance(lossless, Lossless):
        exact, limit = lossless.runs, thresholds.MAX_KL[lossless.grade]
    elif reference.original and not reference.original.facts.no_reference:
        step("Running it at long range")
        exact = subject.run_exactly(partial(run_exactly, reference=reference))
        limit = max(thresholds.MAX_KL[subject.file_type], max_kl or 0)  # --max-kl is for the file under test alone
    else:
        return runs, ""
    for name, each in exact.evaluations.items():
        far = max(each.scores.passages.positions, default=0) if each.scores else 0
        if each.rotated or not far:  # without RoPE, the positions have changed nothing
            runs[name] = _Run(each, limit + thresholds.KL_AT_FAR_POSITIONS * far**2, not isinstance(lossless, str))
    return runs, exact.skipped


def _explain_failure(subject: Subject, run: _Run) -> tuple[str, dict[str, Any]]:
    scores, checks = run.evaluation.scores, subject.checks
    if not subject.reference.original or checks["tensors"].status == FAILED:
        return "", {}
    assert scores
    text, figures = find_first_divergence(subject, scores.passages)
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
    limit = thresholds.USELESS_KL if report_only else run.limit
    most_perplexity = thresholds.USELESS_PERPLEXITY * distance.reference_perplexity
    predicts_as_well = (run.evaluation.perplexity or math.inf) <= most_perplexity
    status = PASSED if distance.mean_kl <= limit or (report_only and predicts_as_well) else FAILED
    notes += [thresholds.USELESS] * (report_only and status == FAILED)
    figures = asdict(distance) | {"perplexity": run.evaluation.perplexity, "max_kl": run.limit} | layers
    threshold = f"mean KL {limit:g}" + ", for quality" * report_only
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
    usual, _ = text_size(subject.model, subject.reference.context)
    figures: dict[str, Any] = {"tokens": usual, "position": usual - 1}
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
    base_run = evaluate(engine, subject.model, reference)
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


def evaluate(engine: Engine, model: GgufModel, reference: Reference) -> Evaluation:
    if any(name.startswith("dec.") for name in model.tensors):  # llama-perplexity runs no encoder
        engine = engine.probe()
    length, count = (reference.context, CHUNKS) if reference.whole_text else text_size(model, reference.context)
    return engine.evaluate(model.first, reference.corpus, length, chunks=count)


TASK = Task(fits=lambda *_: True, run=evaluate, compare=compare, run_exactly=run_exactly, chats=True)
