"""Upstream prefers a tokenizer.model even to a byte-level tokenizer.json, though it then is tiktoken's or stale."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples


def has_both(checkpoint: Checkpoint) -> bool:
    is_byte_level = checkpoint.vocabulary is not None and checkpoint.vocabulary.kind == "byte-level"
    return is_byte_level and "tokenizer.model" in checkpoint.files


def as_if_absent(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    raise FileNotFoundError("this architecture needs a SentencePiece vocabulary, and tokenizer.json is byte-level")


def fixed(upstream: Upstream) -> bool:
    sample = samples.byte_level(samples.llama()).with_files({"tokenizer.model": b"IQ== 0\nIg== 1\n"})
    return sample.convert(upstream).metadata.get("tokenizer.ggml.model") == "gpt2"


PATCH = Patch(
    status=Pending(), applies=has_both, hooks={"TextModel._set_vocab_sentencepiece": as_if_absent}, fixed=fixed
)
