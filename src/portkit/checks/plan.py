"""Checks what upstream is about to write, before the first byte."""

import inspect
import math
from contextlib import suppress
from typing import Any

from portkit import modeling
from portkit.checkpoint import Checkpoint, tensors
from portkit.findings import Findings
from portkit.patching import Metadata

ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "mlp_hidden_act", "mamba_hidden_act")
SAME_ACTIVATION = dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu"
) | {"swish": "silu"}
# Switches that change the arithmetic and no tensor, and that no GGUF key records.
UNRECORDED = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "apply_residual_connection_post_layernorm")
# These scale attention by the head size, but at exactly this depth by the width per head.
SCALE_BY_WIDTH = {"gemma2": 46, "gemma3": 62}
# Up to the model's context length these are plain RoPE.
PLAIN_ROPE = ("default", "dynamic", "mrope")


def check_plan(model: Any, writer: Any, checkpoint: Checkpoint, findings: Findings) -> None:
    """For a whole language model that transformers knows."""
    metadata = Metadata(writer)
    shapes = {name: info.shape for shard in writer.tensors for name, info in shard.items()}
    _check_agreement(metadata, shapes, findings)
    _check_head(checkpoint, shapes, findings)
    defaults = modeling.default_settings(checkpoint)
    for key, value, assumed in _ignored_settings(model, metadata, shapes, checkpoint, defaults):
        findings.refuse(
            f"config.json sets {key} to {value}, but llama.cpp's {writer.arch} would silently use {assumed}. "
            "If the config is wrong, mend it; if not, llama.cpp can't run this model.",
            "settings",
        )


def check_finite_metadata(writer: Any, findings: Findings) -> None:
    for key, value in Metadata(writer).items():
        if isinstance(value, float) and not math.isfinite(value):
            findings.refuse(f"The setting {key} would be {value}. Give it a finite value in config.json.", "values")


def _check_agreement(metadata: Metadata, shapes: dict[str, Any], findings: Findings) -> None:
    faults = []
    tokens, rows = len(metadata.get("tokenizer.ggml.tokens", ())), shapes.get("token_embd.weight", [0])[0]
    if tokens and rows and tokens != rows:
        faults.append(f"{tokens:,} tokens for {rows:,} embedding rows")
    may_be_dense = any("dense" in key or "interleave" in key for key in metadata)
    if metadata.get("{arch}.expert_count", 0) > 1 and not may_be_dense and not any("_exps" in name for name in shapes):
        faults.append(f"{metadata['{arch}.expert_count']} experts and no expert tensor")
    for fault in faults:
        findings.refuse(
            f"llama.cpp's converter would declare {fault}, and such a file doesn't load. "
            "If you left out a patch, put it back; otherwise check config.json.",
            "metadata",
        )


def _check_head(checkpoint: Checkpoint, shapes: dict[str, Any], findings: Findings) -> None:
    if not checkpoint.head or not checkpoint.embeddings or "output.weight" in shapes or checkpoint.hollow:
        return
    head, embeddings = checkpoint.tensors[checkpoint.head], checkpoint.tensors[checkpoint.embeddings]
    if head.shape == embeddings.shape and not tensors.equal(head, embeddings):
        findings.refuse(
            f"{checkpoint.head} is a trained output head, but llama.cpp's {checkpoint.model_type} always reuses the "
            "embeddings and would drop it. Train with the head tied to the embeddings.",
            "head",
        )


def _ignored_settings(
    model: Any, metadata: Metadata, shapes: dict[str, Any], checkpoint: Checkpoint, defaults: dict[str, Any]
) -> list[tuple[str, Any, Any]]:
    settings, ignored = checkpoint.settings, []
    for key in (*ACTIVATION_KEYS, *UNRECORDED):
        value, assumed = settings.get(key), defaults.get(key)
        if not isinstance(value, (str, bool)) or assumed is None or _converter_reads(model, key):
            continue
        if SAME_ACTIVATION.get(str(value), value) != SAME_ACTIVATION.get(assumed, assumed):
            ignored.append((key, value, assumed))
    kind = checkpoint.rope["rope_type"]
    scaled = "{arch}.rope.scaling.type" in metadata or any(name.startswith("rope_f") for name in shapes)
    if kind not in PLAIN_ROPE and not scaled and checkpoint.rope.get("factor") != 1:
        ignored.append(("the rope type", kind, "unscaled RoPE"))
    if str(settings.get("position_embedding_type")).startswith("relative_key"):
        ignored.append(("position_embedding_type", settings["position_embedding_type"], "absolute positions"))
    scalar, head = settings.get("query_pre_attn_scalar"), metadata.get("{arch}.attention.key_length")
    if scalar and (depth := SCALE_BY_WIDTH.get(metadata.writer.arch)):
        if metadata["{arch}.block_count"] == depth:
            head = metadata["{arch}.embedding_length"] // metadata["{arch}.attention.head_count"]
        if scalar != head:
            ignored.append(("query_pre_attn_scalar", scalar, head))
    return ignored


def _converter_reads(model: Any, key: str) -> bool:
    """Whether the family's own converter class looks at the key, in which case it records or rejects it."""
    with suppress(OSError, TypeError):
        return f'"{key}"' in inspect.getsource(type(model))
    return False
