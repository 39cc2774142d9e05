"""Computes a model's logits for passages of tokens, in transformers. It runs in a worker."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from portkit.errors import PortkitError, first_line
from portkit.reference import layers, loading, modeling
from portkit.runtime.engine import Passages


def predictions(model: Any, runs: Sequence[Passages]) -> list[list[Any]]:
    """Return the logits of each run's passages, from one pass over the weights."""
    calls = [partial(_logits, model, passages, ids) for passages in runs for ids in passages.inputs]
    try:
        results = iter(layers.run_together(calls))
    except PortkitError:  # the weights couldn't be read
        raise
    except Exception as error:
        raise loading.Unavailable(f"transformers can't run the source: {first_line(error)}") from error
    return [[next(results) for _ in passages.tokens] for passages in runs]


def _logits(model: Any, passages: Passages, ids: list[int]) -> Any:
    inputs = {"input_ids": torch.tensor([ids])}
    if passages.positions:  # without a mask, a gap would be taken for the start of another text
        inputs |= {"position_ids": torch.tensor([passages.positions]), "attention_mask": torch.ones(1, len(ids)).long()}
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = len(ids) - passages.first
    return modeling.outputs(model, **inputs)[0, passages.first - len(ids) : -1].float().numpy()
