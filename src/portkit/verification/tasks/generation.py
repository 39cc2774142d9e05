"""Causal language models: their next-token distributions are compared."""

from collections.abc import Iterator
from dataclasses import asdict, replace

from portkit.findings import FAILED, PASSED, Verdict
from portkit.upstream.runtime import load_failure
from portkit.verification import thresholds
from portkit.verification.evaluation import evaluate, expand
from portkit.verification.report import Check
from portkit.verification.tasks.task import Subject, Task


def compare(subject: Subject) -> Iterator[Check]:
    if subject.trial.lora:
        yield _check_adapter(subject)
    yield _check_logits(subject)


def _check_logits(subject: Subject) -> Check:
    trial, standard, evaluation, notes = subject.trial, subject.standard, subject.evaluation, []
    if subject.file_type.startswith("expanded"):
        trial.runtime.reporter.step("Expanding it to F32")
        expanded = expand(trial.runtime, subject.gguf, subject.scratch / "expanded.gguf")
        evaluation = evaluate(trial, expanded, standard.corpus, standard.context, subject.scratch, "expanded")
        expanded.unlink()
        if not evaluation.dump_path:
            return Check("logits", FAILED, detail=f"Expanded to F32, it doesn't run: {load_failure(evaluation.log)}")
        notes.append("Measured after expanding the file to F32.")
    limit = standard.max_kl(subject.file_type) if trial.max_kl is None else trial.max_kl
    threshold = f"mean KL {limit:g}"
    tokens = evaluation.dump().tokens
    if standard.oracle and tokens.tolist() != standard.oracle.logits.tokens:
        return Check("logits", FAILED, "other tokens", threshold, "The runtime splits the oracle's text differently.")
    if isinstance(distance := standard.distance(evaluation, subject.bos, trial, subject.scratch), Verdict):
        return Check("logits", distance.result, "", threshold, distance.reason)
    perplexity = "unknown" if evaluation.perplexity is None else f"{evaluation.perplexity:,.3f}"
    notes.insert(
        0,
        f"Top-1 agreement {distance.top1_agreement:.1%} over {distance.positions} positions; worst KL "
        f"{distance.worst_kl:.1e} at token {distance.worst_position}; perplexity {perplexity} "
        f"(source {distance.reference_perplexity:,.3f}).",
    )
    if thresholds.shows_only_gross_faults(subject.file_type):
        notes.append("In a quantized file only gross faults show: verify an f32 conversion to prove the model.")
    figures = asdict(distance) | {"perplexity": evaluation.perplexity, "max_kl": limit}
    status = PASSED if distance.mean_kl <= limit else FAILED
    return Check("logits", status, f"mean KL {distance.mean_kl:.1e}", threshold, " ".join(notes), figures)


def _check_adapter(subject: Subject) -> Check:
    from portkit.verification.dump import distance

    plain = evaluate(
        replace(subject.trial, lora=None),
        subject.gguf,
        subject.standard.corpus,
        subject.standard.context,
        subject.scratch,
        "base",
    )
    if not plain.dump_path:
        return Check("adapter", FAILED, detail=f"The base doesn't run alone: {load_failure(plain.log)}")
    base = plain.dump()
    change = distance(subject.evaluation.dump(), map(base.chunk, range(len(base.tokens)))).mean_kl
    changed = change > thresholds.LEAST_CHANGE
    detail = "The adapter changes the output." if changed else "The adapter doesn't change the output."
    limit = f"above {thresholds.LEAST_CHANGE:g}"
    return Check(
        "adapter",
        PASSED if changed else FAILED,
        f"mean KL {change:.1e} from the base",
        limit,
        detail,
        {"mean_kl_from_base": change},
    )


TASK = Task(fits=lambda _: True, runs=True, compare=compare)
