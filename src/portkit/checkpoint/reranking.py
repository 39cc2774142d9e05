"""Recognises a language model that scores a query and a document by the logits of two tokens, such as yes and no."""

import re
from contextlib import suppress

from portkit.checkpoint.card import front_matter
from portkit.checkpoint.model import Checkpoint
from portkit.checkpoint.sentence_modules import Module
from portkit.errors import InputError
from portkit.upstream import quirks

NAME = re.compile(r"qwen3-(vl-)?reranker", re.IGNORECASE)
RANKING_TASKS = ("text-ranking", "text-classification")


def logit_score(checkpoint: Checkpoint) -> Module | None:
    """Return the sentence-transformers module that names the two tokens, if it is the only one after the model."""
    after = checkpoint.sentence.after
    return after[0] if [each.kind for each in after] == ["LogitScore"] and not checkpoint.sentence.pooling else None


def can_score(checkpoint: Checkpoint) -> bool:
    """Return whether llama.cpp's graph for the architecture has such a head."""
    return checkpoint.architecture in quirks.SCORES_BY_TOKENS


def is_qwen3_reranker(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint is a Qwen3-Reranker or a fine-tune of one, whose prompt llama.cpp knows.

    The card's task decides. Words in its text count only if that is ranking; with no task, only its title does.
    """
    if not can_score(checkpoint) or checkpoint.sentence.pooling or checkpoint.adapter:
        return False
    fields, body = dict[str, object](), checkpoint.texts.get("README.md", "")
    with suppress(InputError):
        fields, body = front_matter(body)
    title = next(iter(re.findall(r"^# +(.*)", body, re.MULTILINE)), "")
    names = f"{checkpoint.source.repo} {checkpoint.config.get('_name_or_path')} {fields.get('base_model')}"
    if task := fields.get("pipeline_tag"):
        return task in RANKING_TASKS and bool(NAME.search(f"{names} {body}"))
    return bool(NAME.match(title) or NAME.search(names))


def is_reranker(checkpoint: Checkpoint) -> bool:
    return (can_score(checkpoint) and logit_score(checkpoint) is not None) or is_qwen3_reranker(checkpoint)


def named_tokens(checkpoint: Checkpoint) -> list[int]:
    """Return the ids that LogitScore gives for a match and, if it has one, for a mismatch."""
    config = module.config if (module := logit_score(checkpoint)) else {}
    return [config[key] for key in ("true_token_id", "false_token_id") if config.get(key) is not None]
