"""Reads the log-probabilities that llama-perplexity dumps, and measures their distance from a reference."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from portkit.verification.oracle import Logits

CLIP = 16  # the dump keeps nothing further below the best token, so the reference is clipped alike


def normalised(log_probabilities: Any) -> Any:
    values = np.asarray(log_probabilities, np.float64)
    values = np.maximum(values - values.max(-1, keepdims=True), -CLIP)
    return values - np.log(np.exp(values).sum(-1, keepdims=True))


class Dump:
    """The format is that of llama.cpp's tools/perplexity/perplexity.cpp."""

    def __init__(self, path: Path) -> None:
        self.context, self.vocabulary, chunks = map(int, np.fromfile(path, np.int32, 3, offset=8))
        self.tokens = np.fromfile(path, np.int32, chunks * self.context, offset=20).reshape(chunks, self.context)
        self.first = self.context // 2
        row = np.dtype([("scale", "f4"), ("least", "f4"), ("steps", "u2", self.vocabulary + self.vocabulary % 2)])
        self.rows = np.memmap(path, row, "r", 20 + self.tokens.nbytes, (chunks, self.context - 1 - self.first))

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.rows["scale"]).all() and np.isfinite(self.rows["least"]).all())

    def chunk(self, number: int) -> Any:
        rows = self.rows[number]
        return rows["least"][:, None] + rows["scale"][:, None] * rows["steps"][:, : self.vocabulary]

    def inputs(self, bos: int | None) -> list[list[int]]:
        """What was evaluated: with BOS on, it takes the place of each chunk's first token."""
        return [[row[0] if bos is None else bos, *row[1:]] for row in self.tokens.tolist()]


@dataclass(frozen=True)
class Distance:
    mean_kl: float
    worst_kl: float
    worst_position: int  # in the corpus's tokens
    top1_agreement: float
    positions: int
    reference_perplexity: float


def _distance(dump: Dump, pairs: Iterable[tuple[Any, Any, Any]], perplexity: float) -> Distance:
    measured = [((np.exp(p) * (p - q)).sum(-1), same) for p, q, same in pairs]
    kl, same = np.stack([each[0] for each in measured]), np.stack([each[1] for each in measured])
    chunk, offset = np.unravel_index(kl.argmax(), kl.shape)
    worst = int(chunk * dump.context + dump.first + offset)
    return Distance(max(0.0, float(kl.mean())), float(kl.max()), worst, float(same.mean()), kl.size, perplexity)


def distance(dump: Dump, references: Iterable[Any]) -> Distance:
    """From the reference's log-probabilities for each chunk, over the whole vocabulary."""
    losses = []

    def pairs() -> Iterable[tuple[Any, Any, Any]]:
        for number, reference in enumerate(references):
            losses.append(-np.take_along_axis(reference, dump.tokens[number, dump.first + 1 :, None], -1).mean())
            width = min(dump.vocabulary, reference.shape[-1])  # either may have padding rows
            p, q = normalised(reference[:, :width]), normalised(dump.chunk(number)[:, :width])
            yield p, q, p.argmax(-1) == q.argmax(-1)

    measured = list(pairs())
    return _distance(dump, measured, float(np.exp(np.mean(losses))))


def distance_from_oracle(dump: Dump, oracle: Logits) -> Distance:
    """Over the oracle's top tokens and one more outcome for all the rest, which can only make the figure smaller."""
    shape = (*dump.rows.shape, -1)
    ids, stored = np.reshape(oracle.top_ids, shape), np.reshape(oracle.top_log_probabilities, shape)

    def with_rest(top: Any) -> Any:
        rest = np.log(np.maximum(1 - np.exp(top).sum(-1, keepdims=True), 0) + 1e-4)  # the floor absorbs rounding
        both = np.concatenate([top, rest], -1)
        return both - np.log(np.exp(both).sum(-1, keepdims=True))

    def pairs() -> Iterable[tuple[Any, Any, Any]]:
        for number in range(len(ids)):
            q = normalised(dump.chunk(number))
            top = np.take_along_axis(q, np.minimum(ids[number], dump.vocabulary - 1), -1)
            yield with_rest(stored[number]), with_rest(top), q.argmax(-1) == ids[number, :, 0]

    return _distance(dump, pairs(), oracle.perplexity)
