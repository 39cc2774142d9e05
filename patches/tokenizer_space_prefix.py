"""Upstream decides by model family, and not from tokenizer.json, whether a SentencePiece text starts with a space."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, current, editing_metadata, sentencepiece

KEY = "tokenizer.ggml.add_space_prefix"


def is_sentencepiece(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.kind == "sentencepiece")


def follow_the_file(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    wanted = sentencepiece.adds_space(vocabulary.rules)
    if metadata.get("tokenizer.ggml.model") == "llama" and metadata.get(KEY, True) != wanted:
        metadata[KEY] = wanted


PATCH = Patch(
    status=Pending(),
    applies=is_sentencepiece,
    hooks=editing_metadata(follow_the_file),
    after=["tokenizer_bos"],  # the order of new keys reaches the bytes
)
