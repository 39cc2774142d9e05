"""Chooses the passages of the calibration text for each step. A faster machine, or a smaller model, gets more."""

import math
from dataclasses import dataclass, field
from typing import TypeVar

from portkit.errors import InputError, format_size
from portkit.fitting.inputs import Tokens
from portkit.fitting.layout import Layout

T = TypeVar("T")
# For each step: about how many seconds one forward pass over its tokens may take, and the fewest and the most tokens.
IMATRIX_BUDGET, FISHER_BUDGET, GPTQ_BUDGET = (90, 4096, 16384), (30, 2048, 6144), (600, 16384, 2**18)
TRIAL_TOKENS = 1024
PASSAGE, SHORT_PASSAGE = 512, 256  # tokens. The gradients and the trials hold logits, and so take short ones.


def spread(items: list[T], count: float) -> list[T]:
    """Return `count` evenly spaced items, but at least one and at most all."""
    count = int(max(1, min(count, len(items))))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


@dataclass(frozen=True)
class Schedule:
    layout: Layout
    is_users_text: bool
    wanted: int | None  # --calibration-tokens
    passages: Tokens = field(default_factory=list)  # the whole text, unless there is no reference
    sampled: Tokens = field(default_factory=list)  # from the model, if more are wanted
    flops: float = 0
    memory: int = 0  # bytes

    @property
    def length(self) -> int:
        return min(PASSAGE, self.layout.header.setting("context_length") or PASSAGE)

    def _affordable(self, seconds: float, fewest: int, most: int) -> int:
        return max(fewest, min(most, int(seconds * self.flops / (2 * self.layout.active_weights))))

    @property
    def imatrix_tokens(self) -> int | None:
        """The number of tokens for the imatrix, or None for all of the text."""
        return self.wanted or (None if self.is_users_text else self._affordable(*IMATRIX_BUDGET))

    @property
    def for_imatrix(self) -> Tokens:
        tokens = self.imatrix_tokens
        return spread(self.passages + self.sampled, max(2, tokens // self.length) if tokens else math.inf)

    @property
    def _held_out(self) -> list[int]:
        count = min(TRIAL_TOKENS // min(self.length, SHORT_PASSAGE), len(self.passages) // 4)
        return spread(list(range(len(self.passages))), count)

    @property
    def for_trials(self) -> Tokens:
        """Passages that neither the gradients nor GPTQ see."""
        return [self.passages[number][:SHORT_PASSAGE] for number in self._held_out]

    @property
    def others(self) -> Tokens:
        held_out = set(self._held_out)
        return [each for number, each in enumerate(self.passages) if number not in held_out] + self.sampled

    @property
    def for_gradients(self) -> Tokens:
        tokens = min(self.wanted or math.inf, self._affordable(*FISHER_BUDGET))
        return [each[:SHORT_PASSAGE] for each in spread(self.others, tokens // min(self.length, SHORT_PASSAGE))]

    @property
    def for_gptq(self) -> Tokens:
        """As many passages as time and memory allow."""
        tokens = self.wanted or min(self._most_for_gptq, self._affordable(*GPTQ_BUDGET))
        return spread(self.others, tokens // self.length)

    @property
    def _most_for_gptq(self) -> int:
        """The tokens that fit in memory. GPTQ holds a layer's activations twice, and a few copies of a Hessian."""
        layers = (each for layer, tensors in self.layout.by_layer.items() if layer is not None for each in tensors)
        widest = max((max(each.shape[-2:]) for each in layers), default=1)
        per_token = 8 * (2 * widest + 8 * int(self.layout.header.setting("embedding_length") or widest))
        return max(2 * PASSAGE, (self.memory - 16 * widest**2) // per_token)

    def require_memory_for_gptq(self, tokens: int) -> None:
        if tokens > self._most_for_gptq:
            raise InputError(
                f"GPTQ on {tokens:,} tokens needs more than the {format_size(self.memory)} of memory that is free for "
                f"it. Give --calibration-tokens {self._most_for_gptq} or fewer."
            )
