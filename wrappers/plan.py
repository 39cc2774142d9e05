"""Checks the metadata and tensors that llama.cpp's converter is about to write, before it writes any."""

import inspect
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from portkit.checkpoint import Checkpoint, reranking, tensors
from portkit.checkpoint.adapter import MERGE
from portkit.checkpoint.validation.structure import why_no_tensors
from portkit.checks import Findings, Stage, checks_of
from portkit.errors import list_some
from portkit.patching import Metadata
from portkit.reference import effective_config, modeling
from portkit.upstream import quirks
from portkit.wrappers.heads import check_task
from portkit.wrappers.pieces import check_pieces

ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function", "mlp_hidden_act", "mamba_hidden_act")
SAME_ACTIVATION = dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu"
) | {"swish": "silu"}
# Config switches that change the computation, but that no tensor or GGUF key records.
UNRECORDED = ("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "apply_residual_connection_post_layernorm")
# Up to the model's context length these are plain RoPE.
PLAIN_ROPE = ("default", "dynamic", "mrope")


def check_plan(model: Any, writer: Any, checkpoint: Checkpoint, part: str | None, findings: Findings) -> None:
    """Check the planned file against the checkpoint. `part` is the flag, if any, that selects part of the model."""
    shapes = {name: info.shape for shard in writer.tensors for name, info in shard.items()}
    check_pieces(Metadata(writer), checkpoint, findings)
    if checkpoint.tensors and not part:
        check_task(checkpoint, shapes, findings)
    if part or not checkpoint.tensors or not modeling.is_known(checkpoint):
        reason = modeling.unknown_architecture_message(checkpoint) if checkpoint.tensors else why_no_tensors(checkpoint)
        findings.not_run(f"With {part} only a part of a model is written." if part else reason, *checks_of(Stage.PLAN))
        return
    findings.ran(*checks_of(Stage.PLAN))
    metadata = Metadata(writer)
    _check_metadata_matches_tensors(metadata, shapes, findings)
    _check_head(checkpoint, shapes, findings)
    defaults = modeling.default_settings(checkpoint)
    _check_backbone(checkpoint.original or checkpoint, metadata, defaults, findings)
    for key, value, assumed in _ignored_settings(model, metadata, shapes, checkpoint, defaults):
        findings.refuse(
            f"config.json sets {key} to {value}, but llama.cpp's {writer.arch} would silently use {assumed}. "
            "If the config is wrong, fix it; if not, llama.cpp can't run this model.",
            "settings",
        )


def check_finite_metadata(writer: Any, findings: Findings) -> None:
    for key, value in Metadata(writer).items():
        if isinstance(value, float) and not math.isfinite(value):
            findings.refuse(f"The setting {key} would be {value}. Give it a finite value in config.json.", "values")
        elif value is None:
            findings.refuse(
                f"config.json leaves {key.partition('.')[2]} null, and llama.cpp's {writer.arch} insists on a value. "
                "If the model was trained without one, llama.cpp can't run it."
            )


def check_targets(writer: Any, adapted: Mapping[str, bool], findings: Findings) -> None:
    """Refuse LoRA targets that llama.cpp would ignore. `adapted` has the runtime's answer for each kind it probed."""
    findings.ran("targets")
    pairs = (name for shard in writer.tensors for name in shard if name.endswith(".lora_a"))
    names = [name.removesuffix(".weight.lora_a") for name in pairs]
    kinds = {name: quirks.matrix_kind(name) for name in names}
    if ignored := [
        name for name, kind in kinds.items() if not adapted.get(kind, quirks.applies_adapter(writer.arch, kind))
    ]:
        findings.refuse(
            f"llama.cpp's {writer.arch} would ignore the adapter on {list_some(ignored)}. {MERGE}", "targets"
        )


def _check_metadata_matches_tensors(metadata: Metadata, shapes: dict[str, Any], findings: Findings) -> None:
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
    if not checkpoint.head or not checkpoint.embeddings or "output.weight" in shapes:
        return
    if reranking.is_reranker(checkpoint):  # its two rows of the head are written
        return
    if checkpoint.headers_only:
        findings.not_run("Only the weights' headers were read.", "head")
        return
    head, embeddings = checkpoint.tensors[checkpoint.head], checkpoint.tensors[checkpoint.embeddings]
    if head.shape == embeddings.shape and not tensors.equal(head, embeddings):
        findings.refuse(
            f"{checkpoint.head} is a trained output head, but llama.cpp's {checkpoint.model_type} always reuses the "
            "embeddings and would drop it. Train with the head tied to the embeddings.",
            "head",
        )


def _check_backbone(checkpoint: Checkpoint, metadata: Metadata, defaults: dict[str, Any], findings: Findings) -> None:
    """Refuse a decoder that was saved through AutoModel without its head. An embedding model needs no head."""
    embeds = "{arch}.pooling_type" in metadata or metadata.get("{arch}.attention.causal") is False
    untied = (defaults | checkpoint.settings).get("tie_word_embeddings") is False
    if untied and not embeds and not metadata.shape("output.weight") and effective_config.is_backbone(checkpoint):
        findings.refuse(
            f"lm_head.weight is missing: the checkpoint was saved as {checkpoint.architecture}, without its untied "
            "head, and llama.cpp can't generate text without it. Save it through AutoModelForCausalLM. If it is only "
            "for embeddings, override this.",
            "head",
        )


def _ignored_settings(
    model: Any, metadata: Metadata, shapes: dict[str, Any], checkpoint: Checkpoint, defaults: dict[str, Any]
) -> list[tuple[str, Any, Any]]:
    settings, ignored = checkpoint.settings, list[tuple[str, Any, Any]]()
    for key in (*ACTIVATION_KEYS, *UNRECORDED):
        value, assumed = settings.get(key), defaults.get(key)
        assumed = quirks.ACTIVATIONS.get(metadata.architecture, assumed) if key == "hidden_act" else assumed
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
    normalises = quirks.NORMALISES_EXPERTS.get(metadata.architecture)
    stated = (defaults | settings).get("norm_topk_prob") if "norm_topk_prob" in defaults else None
    if None not in (normalises, stated) and bool(stated) != normalises and any("_exps" in name for name in shapes):
        ignored.append(("norm_topk_prob", stated, normalises))
    width = shapes.get("blk.0.ffn_up.weight", [math.inf])[0]
    if width < quirks.LEAST_SPARSE_WIDTH.get(metadata.architecture, 0):
        ignored.append(("intermediate_size", width, f"{width - 1} in the variance for activation_sparsity_pattern"))
    ignored += quirks.fixed_temperature(metadata.architecture, settings, metadata.get("{arch}.context_length", 0))
    if scalar := settings.get("query_pre_attn_scalar"):
        sizes = ("block_count", "embedding_length", "attention.head_count", "attention.key_length")
        used = quirks.attention_scalar(metadata.writer.arch, *(metadata.get(f"{{arch}}.{key}", 0) for key in sizes))
        if used not in (None, scalar):
            ignored.append(("query_pre_attn_scalar", scalar, used))
    return ignored


def _converter_reads(model: Any, key: str) -> bool:
    """Return whether the family's own converter class reads the key, in which case it records or rejects it."""
    with suppress(OSError, TypeError):
        return f'"{key}"' in inspect.getsource(type(model))
    return False
