"""Computes the KL divergence and the perplexity from logits."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from portkit.runtime.engine import Logits, Passages


def log_probabilities(logits: Any, clip: float = np.inf, dtype: Any = np.float64) -> Any:
    """Return the log-softmax of each row, with no value further than `clip` below the row's best."""
    values = np.array(logits, dtype)
    values -= values.max(-1, keepdims=True)
    np.maximum(values, -min(clip, 700), out=values)
    values -= np.log(np.exp(values).sum(-1, keepdims=True))
    return values


def kl_divergence(reference: Any, logits: Any, clip: float = np.inf, dtype: Any = np.float64) -> Any:
    """Return the KL divergence of each row of `logits` from that row of `reference`."""
    p, q = log_probabilities(reference, clip, dtype), log_probabilities(logits, clip, dtype)
    return (np.exp(p) * (p - q)).sum(-1)


def each_passage(logits: Logits) -> Iterator[Any]:
    return map(logits.of, range(len(logits.passages.tokens)))


def are_finite(logits: Logits) -> bool:
    """Return whether each row's best logit is finite. A token that the model rules out may have -Inf."""
    return all(np.isfinite(rows.max(-1)).all() for rows in each_passage(logits))


def _losses(logits: Any, ids: Any) -> Any:
    shifted = logits - logits.max(-1, keepdims=True)
    totals = np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)
    return np.log(totals) - np.maximum(np.take_along_axis(shifted, ids, -1), -700)


def perplexity(passages: Passages, logits: Iterable[Any]) -> float:
    """Return the perplexity of the passages' scored tokens, from each passage's logits."""
    next_tokens = np.array(passages.tokens)[:, passages.first + 1 :, None]
    with np.errstate(all="ignore"):
        # Hidden states, which may replace the logits, have fewer columns than there are tokens.
        pairs = zip(logits, next_tokens, strict=True)
        losses = [_losses(rows, ids % rows.shape[-1]) for rows, ids in pairs]
        return float(np.exp(np.mean(losses)))
