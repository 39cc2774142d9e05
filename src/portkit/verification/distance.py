"""Measures how far llama.cpp's logits are from a reference's: KL divergence and top-1 agreement."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from portkit.runtime.engine import Logits, Passages
from portkit.runtime.metrics import each_passage, kl_divergence, log_probabilities, perplexity
from portkit.verification.oracle import CLIP, StoredLogits


@dataclass(frozen=True)
class Distance:
    mean_kl: float
    median_kl: float
    worst_kl: float
    worst_position: int  # in the corpus's tokens
    top1_agreement: float
    positions: int
    reference_perplexity: float


def _distance(passages: Passages, pairs: Iterable[tuple[Any, Any]], reference_perplexity: float) -> Distance:
    measured = list(pairs)
    kl, same = np.stack([each[0] for each in measured]), np.stack([each[1] for each in measured])
    chunk, offset = np.unravel_index(kl.argmax(), kl.shape)
    worst = int(chunk * len(passages.tokens[0]) + passages.first + offset)
    mean, median = (float(np.maximum(each, 0)) for each in (kl.mean(), np.median(kl)))
    return Distance(mean, median, float(kl.max()), worst, float(same.mean()), kl.size, reference_perplexity)


def distance(scores: Logits, references: list[Any]) -> Distance:
    """Return the distance over the whole vocabulary. `references` holds the reference's logits for each passage."""

    def pairs() -> Iterable[tuple[Any, Any]]:
        for reference, rows in zip(references, each_passage(scores), strict=True):
            width = min(scores.vocabulary, reference.shape[-1])  # either may have padding rows
            p, q = reference[:, :width], rows[:, :width]
            yield kl_divergence(p, q, scores.CLIP), p.argmax(-1) == q.argmax(-1)

    return _distance(scores.passages, pairs(), perplexity(scores.passages, references))


def distance_from_oracle(scores: Logits, oracle: StoredLogits) -> Distance:
    """Return the distance over the oracle's top tokens plus one bucket for the rest, which can only lower the KL."""
    shape = (len(oracle.tokens), -1, len(oracle.top_ids[0]))
    ids, stored = np.reshape(oracle.top_ids, shape), np.reshape(oracle.top_log_probabilities, shape)

    def with_rest(top: Any) -> Any:
        rest = np.log(np.maximum(1 - np.exp(top).sum(-1, keepdims=True), 0) + 1e-4)  # the floor absorbs rounding
        return np.concatenate([top, rest], -1)

    def pairs() -> Iterable[tuple[Any, Any]]:
        for number, rows in enumerate(each_passage(scores)):
            q = log_probabilities(rows, CLIP)
            top = np.take_along_axis(q, np.minimum(ids[number], scores.vocabulary - 1), -1)
            yield kl_divergence(with_rest(stored[number]), with_rest(top)), q.argmax(-1) == ids[number, :, 0]

    return _distance(scores.passages, pairs(), oracle.perplexity)
