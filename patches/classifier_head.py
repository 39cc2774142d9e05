"""Upstream drops BERT's pooler, a head's default labels and DistilBERT's ReLU, so the scores are wrong."""

import re
from typing import Any

from portkit.patching import (
    Checkpoint,
    Metadata,
    Original,
    Patch,
    Pending,
    Upstream,
    current,
    editing_settings,
    kind,
    renaming,
    samples,
    stand_aside,
    weight,
)

LABELS, ACTIVATION = "{arch}.classifier.output_labels", "{arch}.classifier.activation"
STEEPNESS = 128  # a power of two, so that no weight is rounded


def has_a_head(checkpoint: Checkpoint) -> bool:
    scoring = checkpoint.architecture.endswith("ForSequenceClassification") and not checkpoint.sentence.pooling
    return scoring and not checkpoint.adapter


def as_robertas(name: str) -> str:
    """The runtime's head is RoBERTa's: a dense layer, an activation, and the projection to the labels."""
    name = re.sub(r"^classifier\.(weight|bias)$", r"classifier.out_proj.\1", name)
    return name.replace("bert.pooler.dense.", "classifier.dense.")


def index_tensors(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if current().checkpoint.model_type in ("bert", "distilbert", "modernbert"):
        return renaming(as_robertas)["ModelBase.index_tensors"](original, model, *args, **kwargs)
    stand_aside()
    return original(*args, **kwargs)


def describe_head(metadata: Metadata) -> None:
    checkpoint = current().checkpoint
    if metadata.shape("cls.output.weight"):
        metadata.setdefault(LABELS, kind.labels(checkpoint))
    if checkpoint.model_type == "distilbert":
        metadata[ACTIVATION] = "gelu"


def steepen(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    """The runtime's head has no ReLU. But gelu(k * x) / k is within 0.17 / k of it, and equal away from zero."""
    factor = STEEPNESS if name.startswith("pre_classifier.") else 1 / STEEPNESS if name.endswith("proj.weight") else 1
    if factor == 1 or "classifier" not in name:
        stand_aside()
        return original(data, name, bid)
    return original(data * factor, name, bid)


def fixed(upstream: Upstream) -> bool:
    tensors = {"bert.pooler.dense.weight": weight(*[samples.WIDTH] * 2), "classifier.weight": weight(2, samples.WIDTH)}
    sample = samples.family("BertForSequenceClassification", model_type="bert").with_tensors(tensors)
    written = sample.convert(upstream)
    return "cls.output.weight" in written.tensors and "cls.weight" in written.tensors and LABELS in written.metadata


PATCH = Patch(
    status=Pending(),
    applies=has_a_head,
    hooks={
        "ModelBase.index_tensors": index_tensors,
        "DistilBertModel.modify_tensors": steepen,
        **editing_settings(describe_head),
    },
    fixed=fixed,
)
