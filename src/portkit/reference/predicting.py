"""Computes a model's logits for passages of tokens, in transformers. It runs in a worker."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from portkit.errors import first_line
from portkit.reference import loading, modeling
from portkit.runtime.engine import Passages


def predictions(model: Any, passages: Passages) -> Iterator[Any]:
    for ids in passages.inputs:
        inputs = {"input_ids": torch.tensor([ids])}
        if passages.positions:  # without a mask, a gap would be taken for the start of another text
            inputs |= {
                "position_ids": torch.tensor([passages.positions]),
                "attention_mask": torch.ones(1, len(ids)).long(),
            }
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"] = len(ids) - passages.first
        try:
            with torch.no_grad():
                logits = modeling.outputs(model, **inputs)
        except Exception as error:
            raise loading.Unavailable(f"transformers can't run the source: {first_line(error)}") from error
        yield logits[0, passages.first - len(ids) : -1].float().numpy()
