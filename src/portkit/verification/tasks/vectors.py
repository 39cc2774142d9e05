"""Embedding models, rerankers and classifiers: each text gives one vector, and those are compared."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from portkit.checkpoint import kind
from portkit.checkpoint.sentence_modules import POOLING_TYPES, RANK
from portkit.checks import FAILED, LIMITED, NOT_RUN, PASSED, Check
from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import EXACT, Engine, Evaluation, Passages
from portkit.verification import thresholds
from portkit.verification.divergence import find_first_divergence
from portkit.verification.oracle import Vectors
from portkit.verification.reference import Reference
from portkit.verification.sample_texts import samples
from portkit.verification.tasks.task import Runnable, Subject, Task

POOLINGS = {number: name for name, number in POOLING_TYPES.items()} | {RANK: "rank"}
Rows = list[list[float]]


def plan_vectors(model: GgufModel, reference: Reference) -> Vectors | None:
    """What to ask, if the source is of this kind. Only an oracle's come with the answers."""
    if reference.oracle or not reference.original:
        return reference.oracle.vectors if reference.oracle else None
    checkpoint, vocabulary = reference.original.checkpoint, reference.vocabulary
    sort = kind.kind_of(checkpoint, model.tensors)
    if sort not in (kind.EMBEDDING, *kind.SCORING) or not vocabulary or not vocabulary.text:
        return None
    template = None if kind.has_task_head(checkpoint) else model.header.metadata.get("tokenizer.chat_template.rerank")
    is_pair = sort in kind.SCORING and not template and kind.scores_pairs(checkpoint)
    layout = vocabulary.pairing()
    return Vectors(
        kind=sort,
        pooling=checkpoint.sentence.pooling_type,
        normalised=checkpoint.sentence.normalises,
        around=[layout.before, layout.between, layout.after] if is_pair else [*vocabulary.wrapping()] * (not template),
        words=[vocabulary.tokenizer.token_to_id(word) or 0 for word in ("yes", "no")] if template else [],
        samples=samples(replace(checkpoint, vocabulary=vocabulary), reference.corpus, template),
    )


def run(engine: Engine, gguf: Path, model: GgufModel, reference: Reference) -> Evaluation:
    asked = plan_vectors(model, reference)
    assert asked
    own = model.header.setting("pooling_type") if asked.pooling else None
    pooling = RANK if asked.kind in kind.SCORING else own or POOLING_TYPES["mean"]
    path, length = Path(tempfile.mkdtemp(dir=engine.scratch), "vectors"), str(max(len(e.ids) for e in asked.samples))
    runs = [{"tokens": each.ids, "positions": [], "first": 0, "embeddings": str(path)} for each in asked.samples]
    texts = [{"text": "a", "wrapped": wrapped, "specials": True} for wrapped in (True, False)]
    sizes = [word for flag in ("-c", "-b", "-ub") for word in (flag, length)]
    answer, log = engine.probe().ask(gguf, [*sizes, *EXACT], runs=runs, pooling=pooling, texts=texts)
    if "error" in answer:
        return Evaluation(log, "loaded" in answer, answer["error"])
    import numpy as np

    (wrapped, bare), pair = answer["texts"], answer["pair"]
    start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(bare)] == bare), 0)
    single = [wrapped[:start], wrapped[start + len(bare) :]]
    around = [pair["before"], pair["between"], pair["after"]] if len(asked.around) == 3 else single
    outputs = np.fromfile(path, np.float32).reshape(len(runs), -1).tolist()
    return Evaluation(log, True, "", window=answer["model"]["window"], vectors=outputs, around=around)


def _distance(asked: Vectors, found: Rows, wanted: Rows) -> float:
    """The worst difference of a score; or the worst 1 - cosine, with the lengths counted unless they are normalised."""
    if len(found[0]) != len(wanted[0]):
        return math.inf
    if asked.kind in kind.SCORING:
        return max(abs(a - b) for pair in zip(found, wanted, strict=True) for a, b in zip(*pair, strict=True))
    worst = 0.0
    for ours, theirs in zip(found, wanted, strict=True):
        lengths = math.hypot(*ours) or math.inf, math.hypot(*theirs) or math.inf
        cosine = math.fsum(a * b for a, b in zip(ours, theirs, strict=True)) / math.prod(lengths)
        worst = max(worst, 1 - cosine, 0 if asked.normalised else (min(lengths) / max(lengths) - 1) ** 2 / 2)
    return worst


def _judged(name: str, asked: Vectors, found: Rows | None, wanted: Rows, max_kl: float) -> Check:
    distance, detail = _distance(asked, found, wanted) if found else math.inf, ""
    if asked.kind in kind.SCORING:
        largest = max(abs(score) for scores in wanted for score in scores)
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
    asked = plan_vectors(model, reference)
    assert asked and evaluation.vectors
    if fault := _plain_fault(asked, model, evaluation):
        yield Check("logits", FAILED, "differ", detail=fault)
        return
    if isinstance(wanted := reference.vectors(asked), Check):
        yield wanted
        return
    host = subject.engine.on_host()
    limit = reference.max_kl(subject.file_type) if options.max_kl is None else options.max_kl
    found, exact = _judged("logits", asked, evaluation.vectors, wanted, limit), subject.restored
    if isinstance(exact, Runnable):
        rows = run(host, exact.path, model, reference).vectors
        lossless = _judged("lossless", asked, rows, wanted, thresholds.MAX_KL[exact.grade])
        yield _explained(lossless, subject, host, exact.path, asked)
        proven = lossless.status != FAILED and subject.checks["tensors"].status == PASSED
        if proven and not options.device and not options.runtime_args and options.max_kl is None:
            found = replace(found, status=PASSED, threshold="none: its quality", detail="")
    elif exact:
        yield Check("lossless", NOT_RUN, detail=exact)
    yield found if exact else _explained(found, subject, host, model.first, asked)


def _plain_fault(asked: Vectors, model: GgufModel, evaluation: Evaluation) -> str | None:
    if asked.pooling and (own := model.header.setting("pooling_type")) != asked.pooling:
        return f"The file's pooling is {POOLINGS.get(own, 'none')}, and the source's is {POOLINGS[asked.pooling]}."
    if asked.around and evaluation.around != asked.around:
        return f"llama.cpp puts the ids {evaluation.around} around a text, and the source's tokenizer {asked.around}."
    return None


def _explained(check: Check, subject: Subject, host: Engine, gguf: Path, asked: Vectors) -> Check:
    original = subject.reference.original
    if check.status != FAILED or not original or subject.checks["tensors"].status == FAILED:
        return check
    if any(sample.second_from for sample in asked.samples):
        return replace(check, detail="The source gives a pair's second text its own token type, and llama.cpp can't.")
    text, figures = find_first_divergence(host, gguf, Passages([asked.samples[-1].ids[:512]], None, 0), 0, original)
    if subject.checks["tensors"].figures.get("not_in_the_file"):
        text += f" {subject.checks['tensors'].detail}"
    return replace(check, detail=text, figures=check.figures | figures)


def fits(model: GgufModel, reference: Reference) -> bool:
    return plan_vectors(model, reference) is not None


TASK = Task(fits=fits, run=run, compare=compare)
