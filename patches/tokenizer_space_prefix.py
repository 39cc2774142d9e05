"""Upstream decides from the model family, not from tokenizer.json, whether SentencePiece prepends a space."""

from portkit.patching import (
    Checkpoint,
    Metadata,
    Patch,
    Pending,
    Upstream,
    current,
    editing_metadata,
    samples,
    sentencepiece,
)

KEY = "tokenizer.ggml.add_space_prefix"


def is_sentencepiece(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.kind == "sentencepiece")


def write_space_prefix(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    wanted = sentencepiece.adds_space(vocabulary.rules)
    if metadata.get("tokenizer.ggml.model") == "llama" and metadata.get(KEY, True) != wanted:
        metadata[KEY] = wanted


def fixed(upstream: Upstream) -> bool:
    def follows(family: str, wanted: bool) -> bool:
        result = samples.pieces(samples.family(f"{family}ForCausalLM"), adds_space=wanted).convert(upstream)
        return not result.failure and result.metadata.get(KEY, True) == wanted

    return all(follows(family, wanted) for family in ("Llama", "Gemma", "Gemma2", "Gemma3") for wanted in (False, True))


PATCH = Patch(
    status=Pending(),
    applies=is_sentencepiece,
    hooks=editing_metadata(write_space_prefix),
    fixed=fixed,
    after=["tokenizer_bos"],  # the order of new keys affects the output bytes
)
