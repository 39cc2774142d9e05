"""Measures the distance of the runtime's scores from a reference."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from portkit.verification.evaluation import Passages, Scores
from portkit.verification.oracle import CLIP, Logits


def normalised(logits: Any, clip: float = np.inf) -> Any:
    """Log-probabilities, with none further than `clip` below the best."""
    values = np.asarray(logits, np.float64)
    values = np.maximum(values - values.max(-1, keepdims=True), -min(clip, 700))
    return values - np.log(np.exp(values).sum(-1, keepdims=True))


def each_passage(scores: Scores) -> Iterator[Any]:
    return map(scores.of, range(len(scores.passages.tokens)))


def is_finite(scores: Scores) -> bool:
    """A token that the model rules out may have the logit -Inf."""
    return all(np.isfinite(rows.max(-1)).all() for rows in each_passage(scores))


def _perplexity(passages: Passages, logits: Iterable[Any]) -> float:
    following = np.array(passages.tokens)[:, passages.first + 1 :, None]
    with np.errstate(all="ignore"):
        # Hidden states, which may stand for logits, have fewer columns than there are tokens.
        pairs = zip(logits, following, strict=True)
        losses = [-np.take_along_axis(normalised(rows), ids % rows.shape[-1], -1) for rows, ids in pairs]
        return float(np.exp(np.mean(losses)))


def perplexity(scores: Scores) -> float:
    return round(_perplexity(scores.passages, each_passage(scores)), 4)


@dataclass(frozen=True)
class Distance:
    mean_kl: float
    worst_kl: float
    worst_position: int  # in the corpus's tokens
    top1_agreement: float
    positions: int
    reference_perplexity: float


def _distance(passages: Passages, pairs: Iterable[tuple[Any, Any, Any]], perplexity: float) -> Distance:
    measured = [((np.exp(p) * (p - q)).sum(-1), same) for p, q, same in pairs]
    kl, same = np.stack([each[0] for each in measured]), np.stack([each[1] for each in measured])
    chunk, offset = np.unravel_index(kl.argmax(), kl.shape)
    worst = int(chunk * len(passages.tokens[0]) + passages.first + offset)
    return Distance(float(np.maximum(kl.mean(), 0)), float(kl.max()), worst, float(same.mean()), kl.size, perplexity)


def distance(scores: Scores, references: list[Any]) -> Distance:
    """From the reference's logits for each passage, over the whole vocabulary."""

    def pairs() -> Iterable[tuple[Any, Any, Any]]:
        for reference, rows in zip(references, each_passage(scores), strict=True):
            width = min(scores.vocabulary, reference.shape[-1])  # either may have padding rows
            p, q = normalised(reference[:, :width], scores.CLIP), normalised(rows[:, :width], scores.CLIP)
            yield p, q, p.argmax(-1) == q.argmax(-1)

    return _distance(scores.passages, pairs(), _perplexity(scores.passages, references))


def distance_from_oracle(scores: Scores, oracle: Logits) -> Distance:
    """Over the oracle's top tokens and one more outcome for all the rest, which can only make the figure smaller."""
    shape = (len(oracle.tokens), -1, len(oracle.top_ids[0]))
    ids, stored = np.reshape(oracle.top_ids, shape), np.reshape(oracle.top_log_probabilities, shape)

    def with_rest(top: Any) -> Any:
        rest = np.log(np.maximum(1 - np.exp(top).sum(-1, keepdims=True), 0) + 1e-4)  # the floor absorbs rounding
        both = np.concatenate([top, rest], -1)
        return both - np.log(np.exp(both).sum(-1, keepdims=True))

    def pairs() -> Iterable[tuple[Any, Any, Any]]:
        for number, rows in enumerate(each_passage(scores)):
            q = normalised(rows, CLIP)
            top = np.take_along_axis(q, np.minimum(ids[number], scores.vocabulary - 1), -1)
            yield with_rest(stored[number]), with_rest(top), q.argmax(-1) == ids[number, :, 0]

    return _distance(scores.passages, pairs(), oracle.perplexity)


def mean_kl(scores: Scores, reference: Scores) -> float:
    """Between two runs of the runtime, in float32 for speed. The reference may have more passages."""
    found = []
    for ours, theirs in zip(each_passage(scores), each_passage(reference), strict=False):
        for row, right in zip(ours, theirs, strict=True):  # a row stays in the processor's cache
            p, q = (np.maximum(each - each.max(), -80) for each in (right, row))
            odds = np.exp(p)
            found.append(odds @ (p - q) / odds.sum() + np.log(np.exp(q).sum() / odds.sum()))
    return float(np.mean(found, dtype="f8"))
