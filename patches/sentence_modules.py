"""Upstream drops sentence-transformers' Dense modules, and for many architectures its pooling."""

from collections.abc import Callable
from typing import Any

from portkit.patching import (
    Checkpoint,
    Metadata,
    Patch,
    Pending,
    Upstream,
    adding_tensors,
    current,
    editing_settings,
    quirks,
    samples,
)

POOLING = "{arch}.pooling_type"


def has_modules(checkpoint: Checkpoint) -> bool:
    return checkpoint.sentence.pooling_type is not None


def add_dense(model: Any) -> dict[str, Callable[[], Any]]:
    """Return loaders for the Dense modules' weights, but only if the runtime's graph can run all of them."""
    from portkit.patching import reference

    checkpoint, metadata = current().checkpoint, Metadata(model.gguf_writer)
    layers = [reference.dense_weights(checkpoint, module) for module in checkpoint.sentence.of("Dense")]
    shapes = [(layer["weight"].shape[0], layer["weight"].shape[1], "bias" in layer) for layer in layers]
    if not layers or not quirks.runs_dense(metadata.architecture, shapes):
        return {}
    if model.sentence_transformers_dense_modules and metadata.architecture == "gemma-embedding":
        return {}  # upstream was asked to write them
    for number, (outputs, inputs, _) in enumerate(shapes, 2):
        if metadata.architecture.startswith("gemma"):
            model.gguf_writer.add_dense_features_dims(f"dense_{number}", inputs, outputs)
        else:
            model.gguf_writer.add_embedding_length_out(outputs)
    named = ((f"dense_{n}_out.{part}", each) for n, layer in enumerate(layers, 2) for part, each in layer.items())
    return {name: tensor.clone for name, tensor in named}


def write_pooling(metadata: Metadata) -> None:
    metadata[POOLING] = current().checkpoint.sentence.pooling_type


def fixed(upstream: Upstream) -> bool:
    modules = [{"type": "Transformer", "path": ""}, {"type": "Pooling", "path": "1_Pooling"}]
    files = {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": "mean"}}
    return POOLING in samples.llama().with_files(files).convert(upstream).metadata


PATCH = Patch(
    status=Pending(),
    applies=has_modules,
    hooks=adding_tensors(add_dense) | editing_settings(write_pooling),
    fixed=fixed,
)
