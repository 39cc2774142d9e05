"""Finds out which stored tensors affect a model's outputs for text. For workers only."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from portkit.checkpoint import Checkpoint, kind, shrink
from portkit.checkpoint.quantization import decoded_shapes, without_quantization
from portkit.errors import first_line
from portkit.reference import miniature, modeling
from portkit.reference.loading import Unavailable
from portkit.reference.shapes import used_parameters


def find_used_parameters(checkpoint: Checkpoint, names: Collection[str]) -> list[str]:
    """Return the parameters that load from the tensors `names` and get a gradient in a miniature of the model."""
    try:
        cls, config = modeling.model_class(checkpoint), modeling.load_config(modeling.raw_config(checkpoint))
        stored, removed = decoded_shapes(modeling.align_prefixes(checkpoint)), set(map(modeling.short, names))
        model, full_report = modeling.load_weightless(cls, config, stored)
        kept = {name: shape for name, shape in stored.items() if modeling.short(name) not in removed}
        missing = set(modeling.load_weightless(cls, config, kept)[1]["missing_keys"]) - set(full_report["missing_keys"])
        if not (missing := missing & used_parameters(model, checkpoint)):
            return []
        small = shrink.miniatures(without_quantization(checkpoint.config), checkpoint)[0]
        model = miniature.build(replace(checkpoint, config=small), 0)
        model.requires_grad_(False)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        candidates = {name: parameters[name].requires_grad_() for name in sorted(missing)}
        with torch.enable_grad():
            if (total := _run_model(model, checkpoint).sum()).requires_grad:
                total.backward()
    except Exception as error:
        raise Unavailable(f"transformers can't tell whether it uses them: {first_line(error)}") from error
    return [name for name, parameter in candidates.items() if parameter.grad is not None]


def _run_model(model: Any, checkpoint: Checkpoint) -> Any:
    ids = torch.arange(32)[None] + 4
    return model(ids).logits if kind.kind_of(checkpoint) in kind.SCORING else modeling.outputs(model, input_ids=ids)
