"""Upstream guesses whether BOS is added from the vocabulary's size or the pre-tokenizer's name."""

import json

from portkit.patching import Checkpoint, Metadata, Patch, Pending, current, editing_metadata


def has_merges(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.kind != "other")


def follow_the_file(metadata: Metadata) -> None:
    session = current()
    assert session.checkpoint.vocabulary
    if "tokenizer.ggml.tokens" not in metadata:
        return
    before, after = session.checkpoint.vocabulary.wrapping()
    metadata["tokenizer.ggml.add_bos_token"] = bool(before)
    if before:
        metadata["tokenizer.ggml.bos_token_id"] = before[0]
    if not after and metadata.get("tokenizer.ggml.add_eos_token"):
        metadata["tokenizer.ggml.add_eos_token"] = False
    if not before and json.loads(session.checkpoint.texts.get("tokenizer_config.json", "{}")).get("add_bos_token"):
        session.findings.warn(
            "tokenizer_config.json has add_bos_token, but tokenizer.json adds no BOS, and the GGUF follows that. "
            "If the model needs BOS, put it into tokenizer.json's post_processor."
        )
    if len(before) > 1:
        session.findings.warn(
            f"The tokenizer starts every text with the ids {before}, and GGUF can add only the first."
        )


PATCH = Patch(
    status=Pending(),
    applies=has_merges,
    hooks=editing_metadata(follow_the_file),
    after=["embedding_rows", "rope_base"],  # one removes token ids, and the other adds a key
)
