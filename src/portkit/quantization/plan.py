"""Defines the records of what `--fit` and `--rounding` did, which are stored in the manifest and the lock."""

from typing import Literal

from portkit.stored import Record


class TriedPlan(Record):
    name: str  # one of llama.cpp's mixes, or the estimate that the plan was made by
    size: int
    kl: float  # from the lossless model, on passages of the calibration text


class FitPlan(Record):
    mix: str  # the type that the metadata names
    types: dict[str, str]  # by tensor
    tried: list[TriedPlan] = []  # best first, and the best is this plan


class Rounding(Record):
    """Says that a file was rounded with GPTQ, and what that gained."""

    method: Literal["gptq"] = "gptq"
    tokens: int  # of the calibration text
    kl: float  # from the source, on passages that were held out
    plain_kl: float  # the same with llama-quantize's rounding
    note: str = "These bytes depend on the machine's arithmetic. Another machine gives other bytes of the same quality."
