"""Upstream drops BERT's pooler, a classifier's default labels and DistilBERT's ReLU, so the scores are wrong."""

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


def is_classifier(checkpoint: Checkpoint) -> bool:
    scoring = checkpoint.architecture.endswith("ForSequenceClassification") and not checkpoint.sentence.pooling
    return scoring and not checkpoint.adapter


def to_roberta_name(name: str) -> str:
    """Rename a tensor to fit RoBERTa's head, which the runtime implements: dense, activation, label projection."""
    name = re.sub(r"^classifier\.(weight|bias)$", r"classifier.out_proj.\1", name)
    return name.replace("bert.pooler.dense.", "classifier.dense.")


def index_tensors(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if current().checkpoint.model_type in ("bert", "distilbert", "modernbert"):
        return renaming(to_roberta_name)["ModelBase.index_tensors"](original, model, *args, **kwargs)
    stand_aside()
    return original(*args, **kwargs)


def describe_head(metadata: Metadata) -> None:
    checkpoint = current().checkpoint
    if metadata.shape("cls.output.weight"):
        metadata.setdefault(LABELS, kind.labels(checkpoint))
    if checkpoint.model_type == "distilbert":
        metadata[ACTIVATION] = "gelu"


def imitate_relu(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    """Scale the head's weights so that GELU imitates ReLU, which the runtime's head lacks.

    gelu(k * x) / k is within 0.17 / k of relu(x), and equal to it away from zero.
    """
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
    applies=is_classifier,
    hooks={
        "ModelBase.index_tensors": index_tensors,
        "DistilBertModel.modify_tensors": imitate_relu,
        **editing_settings(describe_head),
    },
    fixed=fixed,
)
