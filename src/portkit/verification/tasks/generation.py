"""Causal language models, and encoders with a decoder: their next-token distributions are compared."""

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
    file: Runnable | None = None  # if its layers are exact enough to tell where they part
    room: int = 0
    distance: "Distance | None" = None

    @property
    def passed(self) -> bool:
        return self.distance is not None and self.distance.mean_kl <= self.limit


def compare(subject: Subject) -> Iterator[Check]:
    reference = subject.reference
    if subject.engine.lora:
        yield _check_adapter(subject)
    host = subject.engine.on_host()
    runs, beyond = _runs(subject, host)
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
    explained = next((run for run in runs.values() if run.file and not run.passed), None)

    def where(*parts: _Run) -> tuple[str, dict[str, Any]]:
        return _explain(subject, host, explained) if explained and any(run is explained for run in parts) else ("", {})

    yield _check_logits(subject, runs, *where(runs["logits"]))
    if lossless := runs.get("lossless"):
        yield _check_lossless(lossless, *where(lossless))
    elif isinstance(subject.restored, str):
        yield Check("lossless", NOT_RUN, detail=subject.restored)
    if reference.original:
        far = [run for name, run in runs.items() if name in RANGE_RUNS]
        yield _check_range(subject, far, beyond, *where(*far))


def _runs(subject: Subject, host: Engine) -> tuple[dict[str, _Run], str | Unsupported]:
    """By the check that they serve; and what lies out of their reach. Only the file itself runs on a device."""
    model, reference, options = subject.model, subject.reference, subject.options
    step, evaluation, best = host.runtime.reporter.step, subject.evaluation, Runnable(model.first, subject.file_type)
    if subject.file_type in thresholds.EXPANDED:  # as it is, it quantizes the activations too, which would hide faults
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
        runs["lossless"] = _Run(evaluation, _limit(best, options.max_kl), best)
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
    far, limit = (
        plan_long_context(model, original.facts, parameters, ids, bos, reference.context),
        _limit(best, options.max_kl),
    )
    exact = best if not isinstance(subject.restored, str) else None
    if far.long:
        runs["window"] = _Run(probe.run(best.path, far.long)[0], limit, exact)
    if far.spread:
        evaluation, answer = probe.run(best.path, far.spread, room=far.room)
        limit += thresholds.KL_AT_FAR_POSITIONS * far.spread.positions[-1] ** 2
        if answer.get("rotated", True):
            runs["rope"] = _Run(evaluation, limit, exact, far.room)
    return runs, far.beyond


def _limit(file: Runnable, max_kl: float | None) -> float:
    """--max-kl is for the file as it is. It can loosen what its lossless model is held to only if that is the file."""
    return max(thresholds.MAX_KL[file.grade], max_kl or 0) if file.is_original else thresholds.MAX_KL[file.grade]


def _explain(subject: Subject, host: Engine, run: _Run) -> tuple[str, dict[str, Any]]:
    original, scores, checks = subject.reference.original, run.evaluation.scores, subject.checks
    if not original or checks["tensors"].status == FAILED:
        return "", {}
    assert run.file and scores
    text, figures = find_first_divergence(host, run.file.path, scores.passages, run.room, original)
    differing = [checks[name].detail for name in ("settings", "metadata") if checks[name].status == FAILED]
    return " ".join(
        [text, *(differing[:1] or ["No setting that the file and the config both state differs."])]
    ), figures


def _check_logits(subject: Subject, runs: dict[str, _Run], where: str, located: dict[str, Any]) -> Check:
    run, options, distance = runs["logits"], subject.options, runs["logits"].distance
    assert distance
    perplexity = "unknown" if run.evaluation.perplexity is None else f"{run.evaluation.perplexity:,.3f}"
    notes = [
        f"Top-1 agreement {distance.top1_agreement:.1%} over {distance.positions} positions; worst KL "
        f"{distance.worst_kl:.1e} at token {distance.worst_position}; perplexity {perplexity} "
        f"(source {distance.reference_perplexity:,.3f}).",
        where,
    ]
    proven = "lossless" in runs and runs["lossless"].passed and subject.checks["tensors"].status == PASSED
    # A proven file's KL is what quantizing cost. But a device or a flag may be at fault, or a limit be set.
    quality = proven and not options.device and not options.runtime_args and options.max_kl is None
    if subject.file_type in thresholds.EXPANDED:
        notes.append("Measured after expanding the file to F32.")
    elif subject.reference.oracle and thresholds.shows_only_gross_faults(subject.file_type):
        notes.append("Against an oracle, a quantized file shows only gross faults. --source compares every tensor.")
    figures = asdict(distance) | {"perplexity": run.evaluation.perplexity, "max_kl": run.limit} | located
    threshold = "none: its quality" if quality else f"mean KL {run.limit:g}"
    status = PASSED if quality or run.passed else FAILED
    return Check("logits", status, f"mean KL {distance.mean_kl:.1e}", threshold, " ".join(filter(None, notes)), figures)


def _check_lossless(run: _Run, where: str, located: dict[str, Any]) -> Check:
    assert run.distance
    figure, figures = f"mean KL {run.distance.mean_kl:.1e}", asdict(run.distance) | {"max_kl": run.limit} | located
    detail = "" if run.passed else f"Even with its weights unquantized, this is not the source model. {where}".strip()
    return Check("lossless", PASSED if run.passed else FAILED, figure, f"mean KL {run.limit:g}", detail, figures)


def _check_range(
    subject: Subject, runs: list[_Run], beyond: str | Unsupported, where: str, located: dict[str, Any]
) -> Check:
    if isinstance(beyond, Unsupported):
        return Check("range", NOT_RUN, detail=str(beyond))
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
    detail = " ".join(filter(None, (*faults, where, beyond)))
    return Check("range", FAILED if faults else PASSED, figure, threshold, detail, figures | located)


def _check_adapter(subject: Subject) -> Check:
    from portkit.runtime.metrics import each_passage
    from portkit.verification.distance import distance

    engine, reference = replace(subject.engine, lora=None), subject.reference
    trained, lora = reference.original and reference.original.adapter, subject.engine.lora
    assert trained and lora
    wanted = trained.config.get("alora_invocation_tokens") or []
    if (found := list(read_header(lora).metadata.get("adapter.alora.invocation_tokens", []))) != wanted:
        return Check("adapter", FAILED, detail=f"Its aLoRA invocation tokens are {found}, and the source's {wanted}.")
    plain = engine.evaluate(subject.model.first, reference.corpus, reference.context)
    if not plain.scores:
        return Check("adapter", FAILED, detail=f"The base doesn't run alone: {plain.failure}")
    assert subject.evaluation.scores
    change = distance(subject.evaluation.scores, list(each_passage(plain.scores))).mean_kl
    changed = change > thresholds.LEAST_CHANGE
    detail = "The adapter changes the output." if changed else "The adapter doesn't change the output."
    if wanted:
        detail += " It was compared as switched on. llama-server does that after its invocation, and llama-cli always."
    figure, limit = f"mean KL {change:.1e} from the base", f"above {thresholds.LEAST_CHANGE:g}"
    return Check("adapter", PASSED if changed else FAILED, figure, limit, detail, {"mean_kl_from_base": change})


def evaluate(engine: Engine, gguf: Path, model: GgufModel, reference: Reference) -> Evaluation:
    if any(name.startswith("dec.") for name in model.tensors):  # llama-perplexity runs no encoder
        engine = engine.probe()
    return engine.evaluate(gguf, reference.corpus, reference.context)


TASK = Task(fits=lambda *_: True, run=evaluate, compare=compare, chats=True)
