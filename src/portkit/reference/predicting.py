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
        given = {"input_ids": torch.tensor([ids])}
        if passages.positions:  # without a mask, a gap would be taken for the start of another text
            given |= {
                "position_ids": torch.tensor([passages.positions]),
                "attention_mask": torch.ones(1, len(ids)).long(),
            }
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            given["logits_to_keep"] = len(ids) - passages.first
        try:
            with torch.no_grad():
                found = modeling.outputs(model, **given)
        except Exception as error:
            raise loading.Unavailable(f"transformers can't run the source: {first_line(error)}") from error
        yield found[0, passages.first - len(ids) : -1].float().numpy()
