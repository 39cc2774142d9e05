"""Verifies embedding models, rerankers and classifiers by comparing the vector that each text gives."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint import kind, reranking
from portkit.checkpoint.sentence_modules import POOLING_TYPES, RANK
from portkit.checks import FAILED, LIMITED, NOT_RUN, PASSED, Check
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import CONTEXT, EXACT, Engine, Evaluation, Passages
from portkit.verification import thresholds
from portkit.verification.divergence import find_first_divergence
from portkit.verification.oracle import Vectors
from portkit.verification.reference import Reference
from portkit.verification.sample_texts import LONGEST, samples
from portkit.verification.tasks.task import ExactRuns, Lossless, Subject, Task
from portkit.verification.text_size import affordable_tokens

POOLINGS = {number: name for name, number in POOLING_TYPES.items()} | {RANK: "rank"}
Rows = list[list[float]]


def plan_vectors(model: GgufModel, reference: Reference) -> Vectors | None:
    """Return the inputs to run, or None for another kind of model. Only an oracle's include the expected outputs."""
    if reference.oracle or not reference.original:
        return reference.oracle.vectors if reference.oracle else None
    checkpoint, vocabulary = reference.original.checkpoint, reference.vocabulary
    model_kind = kind.kind_of(checkpoint, model.tensors)
    if model_kind not in (kind.EMBEDDING, *kind.SCORING) or not vocabulary or not vocabulary.text:
        return None
    template = None if kind.has_task_head(checkpoint) else model.header.metadata.get("tokenizer.chat_template.rerank")
    is_pair = model_kind in kind.SCORING and not template and kind.scores_pairs(checkpoint)
    words = reranking.named_tokens(checkpoint) or [
        vocabulary.tokenizer.token_to_id(word) or 0 for word in ("yes", "no")
    ]
    layout, window = vocabulary.pairing(), reference.settings and reference.settings.window
    longest = max(affordable_tokens(model, LONGEST * 10**9), CONTEXT, (window or 0) + CONTEXT)
    return Vectors(
        kind=model_kind,
        pooling=checkpoint.sentence.pooling_type,
        normalised=checkpoint.sentence.normalises,
        around=[layout.before, layout.between, layout.after] if is_pair else [*vocabulary.wrapping()] * (not template),
        words=words if reranking.is_reranker(checkpoint) else [],
        samples=samples(replace(checkpoint, vocabulary=vocabulary), reference.corpus, template, longest),
    )


def run(engine: Engine, model: GgufModel, reference: Reference) -> Evaluation:
    request = plan_vectors(model, reference)
    assert request
    file_pooling = model.header.setting("pooling_type") if request.pooling else None
    pooling = RANK if request.kind in kind.SCORING else file_pooling or POOLING_TYPES["mean"]
    folder, length = Path(tempfile.mkdtemp(dir=engine.scratch)), str(max(len(each.ids) for each in request.samples))
    paths = {folder / str(number): sample for number, sample in enumerate(request.samples)}
    runs = [{"tokens": each.ids, "positions": [], "first": 0, "embeddings": str(path)} for path, each in paths.items()]
    texts = [{"text": "a", "wrapped": wrapped, "specials": True} for wrapped in (True, False)]
    sizes = [word for flag in ("-c", "-b", "-ub") for word in (flag, length)]
    answer, log = engine.probe().ask(model.first, [*sizes, *EXACT], runs=runs, pooling=pooling, texts=texts)
    if "error" in answer:
        return Evaluation(log, "loaded" in answer, answer["error"])
    import numpy as np

    (wrapped, bare), pair = answer["texts"], answer["pair"]
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    single = [wrapped[:start], wrapped[start + len(bare) :]]
    around = [pair["before"], pair["between"], pair["after"]] if len(request.around) == 3 else single
    outputs = [np.fromfile(path, np.float32).tolist() for path in paths]
    return Evaluation(log, True, "", window=answer["model"]["window"], vectors=outputs, around=around)


def run_exactly(engine: Engine, model: GgufModel, reference: Reference) -> ExactRuns:
    return ExactRuns({"lossless": run(engine, model, reference)})


def _distance(request: Vectors, actual: Rows, expected: Rows) -> float:
    """Return the largest score difference, or for embeddings the largest 1 - cosine similarity.

    For embeddings that aren't normalised, a difference in length counts too.
    """
    if len(actual[0]) != len(expected[0]):
        return math.inf
    if request.kind in kind.SCORING:
        return max(abs(a - b) for pair in zip(actual, expected, strict=True) for a, b in zip(*pair, strict=True))
    worst = 0.0
    for vector, target in zip(actual, expected, strict=True):
        lengths = math.hypot(*vector) or math.inf, math.hypot(*target) or math.inf
        cosine = math.fsum(a * b for a, b in zip(vector, target, strict=True)) / math.prod(lengths)
        worst = max(worst, 1 - cosine, 0 if request.normalised else (min(lengths) / max(lengths) - 1) ** 2 / 2)
    return worst


def _check_outputs(name: str, request: Vectors, actual: Rows | None, expected: Rows, max_kl: float) -> Check:
    distance, detail = _distance(request, actual, expected) if actual else math.inf, ""
    if request.kind in kind.SCORING:
        largest = max(abs(score) for scores in expected for score in scores)
        limit = thresholds.SCORE_PER_KL * max_kl * min(1, 10 * largest)  # tiny scores would all pass
        figure, threshold, figures = f"scores within {distance:.1e}", f"{limit:.2g}", {"worst_difference": distance}
        if limit < distance <= thresholds.SCORE_SHARE * largest:
            detail = "That is a small share of the scores, as llama.cpp's 16-bit approximation of GELU causes."
    else:
        limit = max_kl
        figure, threshold, figures = f"cosine {1 - distance:.7f}", f"{1 - limit:g}", {"cosine": 1 - distance}
    status = PASSED if distance <= limit else LIMITED if detail else FAILED
    figure = figure if math.isfinite(distance) else "other sizes"
    return Check(name, status, figure, threshold, detail, figures | {"max_kl": max_kl})


def compare(subject: Subject) -> Iterator[Check]:
    model, reference, options, evaluation = subject.model, subject.reference, subject.options, subject.evaluation
    request = plan_vectors(model, reference)
    assert request and evaluation.vectors
    if fault := _setup_fault(request, model, evaluation):
        yield Check("logits", FAILED, "differ", detail=fault)
        return
    if isinstance(expected := reference.vectors(request), Check):
        yield expected
        return
    limit = reference.max_kl(subject.file_type) if options.max_kl is None else options.max_kl
    logits, lossless = _check_outputs("logits", request, evaluation.vectors, expected, limit), subject.lossless
    if isinstance(lossless, Lossless):
        rows = lossless.runs.evaluations["lossless"].vectors
        check = _check_outputs("lossless", request, rows, expected, thresholds.MAX_KL[lossless.grade])
        yield _explain_failure(check, subject, request)
        proven = check.status != FAILED and subject.checks["tensors"].status == PASSED
        if proven and not options.device and not options.runtime_args and options.max_kl is None:
            gate = _check_outputs("logits", request, evaluation.vectors, expected, thresholds.USELESS_VECTORS)
            status, detail = (FAILED, thresholds.USELESS) if gate.status == FAILED else (PASSED, "")
            logits = replace(logits, status=status, threshold=f"{gate.threshold}, for quality", detail=detail)
    elif lossless:
        yield Check("lossless", NOT_RUN, detail=lossless)
    yield logits if lossless else _explain_failure(logits, subject, request)


def _setup_fault(request: Vectors, model: GgufModel, evaluation: Evaluation) -> str | None:
    if request.pooling and (own := model.header.setting("pooling_type")) != request.pooling:
        return f"The file's pooling is {POOLINGS.get(own, 'none')}, and the source's is {POOLINGS[request.pooling]}."
    if request.around and evaluation.around != request.around:
        return f"llama.cpp puts the ids {evaluation.around} around a text, and the source's tokenizer {request.around}."
    return None


def _explain_failure(check: Check, subject: Subject, request: Vectors) -> Check:
    original = subject.reference.original
    if check.status != FAILED or not original or subject.checks["tensors"].status == FAILED:
        return check
    if any(sample.second_from for sample in request.samples):
        return replace(check, detail="The source gives a pair's second text its own token type, and llama.cpp can't.")
    text, figures = find_first_divergence(subject, Passages([request.samples[-1].ids[:512]], None, 0))
    if subject.checks["tensors"].figures.get("not_in_the_file"):
        text += f" {subject.checks['tensors'].detail}"
    return replace(check, detail=text, figures=check.figures | figures)


def fits(model: GgufModel, reference: Reference) -> bool:
    return plan_vectors(model, reference) is not None


TASK = Task(fits=fits, run=run, compare=compare, run_exactly=run_exactly)
