"""Handles checkpoints saved in a nonstandard way: under a trainer's wrapper class, or in Mistral's own layout."""

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.source import Source
from portkit.checks import Findings
from portkit.system import worker
from portkit.system.worker import Worker
from portkit.upstream.atlas import shipped_atlas

if TYPE_CHECKING:
    from portkit.reference import modeling
else:
    modeling = worker.module("portkit.reference.modeling")

MISTRAL = "params.json"
LENGTHS = ("max_position_embeddings", "n_ctx", "n_positions", "max_length", "max_sequence_length", "model_max_length")


def without_wrapper_class(checkpoint: Checkpoint, findings: Findings) -> Checkpoint:
    """Replace a wrapper class's name in `architectures` with the model class for the config's model_type."""
    name, config = checkpoint.architecture, checkpoint.config
    if not config.get("architectures") or "auto_map" in config or name in shipped_atlas().architectures:
        return checkpoint
    if not (inner := Worker().run(modeling.wrapped_class, name, config.get("model_type"))):
        return checkpoint
    findings.warn(f"config.json names the class {name}. By its model_type it is converted as {inner}.")
    return checkpoint.with_config(config | {"architectures": [inner]})


def has_only_mistrals_layout(source: Source) -> bool:
    has_own = any(re.fullmatch(r"consolidated.*\.safetensors", name) for name in source.names)
    has_hf = any(re.fullmatch(r"(pytorch_)?model.*\.(safetensors|bin)", name) for name in source.names)
    tokenizer = any(name.startswith(("tokenizer.model", "tekken")) for name in source.names)
    return MISTRAL in source.names and has_own and tokenizer and not (has_hf and "config.json" in source.names)


def with_context_length(checkpoint: Checkpoint, findings: Findings) -> Checkpoint:
    """Set the context length in Mistral's params.json, because a file without one doesn't load.

    A mixture of experts is left alone: the converter assumes a length for it.
    """
    params = checkpoint.config
    length = next((params[key] for key in (*LENGTHS, "max_seq_len") if params.get(key)), None)
    if MISTRAL not in checkpoint.texts or params.get("moe"):
        return checkpoint
    if type(length) is not int:
        findings.refuse(
            f"{MISTRAL} has no max_position_embeddings, and a file without a context length doesn't load. "
            'Add the length from the model\'s card, for example "max_position_embeddings": 32768.'
        )
        return checkpoint
    window = params.get("sliding_window")
    windows = [size for size in (window if isinstance(window, list) else [window]) if type(size) is int and size > 0]
    if windows and min(windows) < length:
        length = min(windows)
        findings.warn(f"llama.cpp ignores this model's sliding_window, so the context length is capped at {length:,}.")
    params = params | {LENGTHS[0]: length}
    return replace(checkpoint, config=params, texts=checkpoint.texts | {MISTRAL: json.dumps(params)})
