"""Describes how closely llama.cpp and transformers agree on a miniature, and sets the thresholds for passing."""

import random
from dataclasses import dataclass

from portkit.checks import FAILED, LIMITED, PASSED, RESULTS
from portkit.runtime.engine import Passages
from portkit.verification.thresholds import KL_AT_FAR_POSITIONS

TOKENS = 96  # of which the last third is scored
RIGHT, TOLERATED = 1e-4, 1e-3  # mean KL
TOLERATED_FAR = 5e-2  # a slightly different RoPE frequency is a large angle at a far position
# Appended to the reason in an error and in a warning, respectively.
CANNOT_RUN = "If config.json is as the model was trained, llama.cpp can't run this model."
SLIGHT = "The difference is small, and llama.cpp's own."


@dataclass(frozen=True)
class Agreement:
    near: float  # mean KL
    far: float = 0  # mean KL at positions spread over the context, minus float32's rounding of RoPE angles
    window: int = 0  # the sliding window that llama.cpp used
    graph: str = ""  # llama.cpp's name for the architecture
    outputs: tuple[float, ...] = ()  # transformers' perplexity in each run, as a summary of its outputs

    def rank(self) -> tuple[int, float]:
        return RESULTS.index(self.result), self.near

    @property
    def result(self) -> str:
        if self.near <= RIGHT and self.far <= RIGHT:
            return PASSED
        return LIMITED if self.near <= TOLERATED and self.far <= TOLERATED_FAR else FAILED

    @property
    def is_exact(self) -> bool:
        return max(self.near, self.far) < 1e-10

    @property
    def figure(self) -> str:
        far = f", and {self.far:.1e} at far positions" if self.far > max(self.near, RIGHT) else ""
        return f"mean KL {self.near:.1e}{far}"


def random_passage(vocab_size: int, context: int | None, seed: int) -> Passages:
    """Return a passage of random token ids, avoiding the special tokens at either end of the vocabulary."""
    rng, count = random.Random(seed), min(TOKENS, context or TOKENS)
    return Passages([[rng.randrange(vocab_size // 8, vocab_size // 2) for _ in range(count)]], None, count - count // 3)


def beyond_rounding(kl: float, passages: Passages) -> float:
    return kl - KL_AT_FAR_POSITIONS * max(passages.positions, default=0) ** 2
