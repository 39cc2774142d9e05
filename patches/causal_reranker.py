"""Upstream takes a Qwen3 for a reranker by words in its card, and ignores the tokens and the prompt saved with it."""

from typing import Any

from portkit.patching import (
    Checkpoint,
    Metadata,
    Original,
    Patch,
    Pending,
    Upstream,
    current,
    editing_metadata,
    kind,
    reranking,
    samples,
    stand_aside,
)

PROMPT, TEMPLATES = "tokenizer.chat_template.rerank", "tokenizer.chat_templates"


def is_language_model(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.startswith(("Qwen3For", "Qwen3VLFor", "Qwen3Model")) and not (
        kind.has_task_head(checkpoint) or checkpoint.adapter
    )


def decide(original: Original, model: Any) -> bool:
    is_reranker = reranking.is_reranker(current().checkpoint)
    if is_reranker == original():
        stand_aside()
    return is_reranker


def find_tokens(original: Original, model: Any) -> None:
    if not (tokens := reranking.named_tokens(current().checkpoint)):
        stand_aside()
        original()
        return
    model.is_rerank, model.is_tied_embeddings = True, model.hparams.get("tie_word_embeddings", False)
    model.token_true_id, model.token_false_id = tokens[0], tokens[-1]


def head_rows(original: Original, model: Any, head: Any) -> Any:
    """With only one token, a second row of zeros makes the runtime's softmax the sigmoid of its logit."""
    import torch

    if len(reranking.named_tokens(current().checkpoint)) != 1:
        stand_aside()
        return original(head)
    rows = original(head)
    return torch.stack([rows[0], rows[1] * 0])


def write_prompt(metadata: Metadata) -> None:
    from portkit.patching import reference

    session = current()
    if reranking.is_reranker(session.checkpoint) and reranking.logit_score(session.checkpoint):
        metadata[PROMPT] = reference.pair_prompt(session.checkpoint, session.folder.parent, session.trust_remote_code)
        metadata[TEMPLATES] = sorted({*metadata.get(TEMPLATES, ()), "rerank"})


def fixed(upstream: Upstream) -> bool:
    sample = samples.byte_level(samples.family("Qwen3ForCausalLM", tie_word_embeddings=True))
    sample = sample.with_tensors(samples.llama().tensors)
    card = "---\npipeline_tag: text-generation\n---\n# Chat\n\n# Qwen3-Reranker\nIt can rank what this finds."
    written = sample.with_files({"README.md": card}).convert(upstream)
    return bool(written.tensors) and "{arch}.pooling_type" not in written.metadata


PATCH = Patch(
    status=Pending(),
    applies=is_language_model,
    hooks={
        "Qwen3Model._is_qwen3_reranker": decide,
        "Qwen3Model._find_rerank_config": find_tokens,
        "Qwen3Model._get_cls_out_tensor": head_rows,
        **editing_metadata(write_prompt),
    },
    fixed=fixed,
    after=["chat_templates"],  # which rewrites the list of templates
)
