"""Computes a model's logits for passages of tokens, in transformers. It runs in a worker."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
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


def greedy_continuations(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """Return the prompts, each with the `count` tokens that the model prefers, past any end of text."""
    from transformers import GenerationConfig

    body, ids = modeling.unwrapped(model), torch.tensor(prompts)
    body.generation_config = GenerationConfig(max_length=ids.shape[1] + count, pad_token_id=0)
    generate = partial(body.generate, ids, attention_mask=torch.ones_like(ids), eos_token_id=[])
    with suppress(Exception):  # a checkpoint's own code may not work with this version's KV cache
        return list(layers.run_together([partial(generate, use_cache=True)])[0].tolist())
    texts = prompts
    for _ in range(count):
        (logits,) = predictions(model, [Passages([[*text, 0] for text in texts], None, len(texts[0]) - 1)])
        texts = [[*text, int(rows[0].argmax())] for text, rows in zip(texts, logits, strict=True)]
    return texts
