"""A token id of -1 in config.json means that there is no such token, and upstream raises on it."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Sample, Upstream, samples


def has_negative_id(checkpoint: Checkpoint) -> bool:
    settings = [*checkpoint.config.items(), *checkpoint.settings.items()]
    return any(key.endswith("_token_id") and type(value) is int and value < 0 for key, value in settings)


def skip_negative(original: Original, vocabulary: Any, kind: str, token_id: Any) -> None:
    if type(token_id) is not int or token_id >= 0:
        original(kind, token_id)


def fixed(upstream: Upstream) -> bool:
    def skips(sample: Sample) -> bool:
        result = samples.byte_level(sample).convert(upstream)
        return not result.failure and "tokenizer.ggml.padding_token_id" not in result.metadata

    nested = samples.family("LlamaForCausalLM", text_config={"pad_token_id": -1})
    return skips(samples.llama(pad_token_id=-1)) and skips(nested)


PATCH = Patch(
    status=Pending(),
    applies=has_negative_id,
    hooks={"gguf.SpecialVocab._set_special_token": skip_negative},
    fixed=fixed,
)
