"""Defines the record of the types that `--fit` chose, which is stored in the manifest and the lock."""

from portkit.stored import Record


class TriedPlan(Record):
    name: str  # one of llama.cpp's mixes, or the estimate that the plan was made by
    size: int
    kl: float  # from the lossless model, on passages of the calibration text


class FitPlan(Record):
    mix: str  # the type that the metadata names
    types: dict[str, str]  # by tensor
    tried: list[TriedPlan] = []  # best first, and the best is this plan
