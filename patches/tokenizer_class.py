"""transformers 4 fails on a tokenizer that version 5 saved: `Tokenizer class TokenizersBackend does not exist`."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Sample, Upstream, current, samples, stand_aside

TARGET = "transformers.AutoTokenizer.from_pretrained"


def has_tokenizer_json(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.text)


def load_as_saved(original: Original, cls: type, folder: Any, *args: Any, **options: Any) -> Any:
    from transformers import PretrainedConfig, PreTrainedTokenizerFast

    try:
        tokenizer = original(folder, *args, **options | {"trust_remote_code": current().trust_remote_code})
    except Exception:
        # tokenizer.json says everything; the class's name, and version 5's list of extra tokens, add nothing to it.
        return PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens={}, config=PretrainedConfig())
    stand_aside()
    return tokenizer


def fixed(upstream: Upstream) -> bool:
    def as_version_4(*args: Any, **options: Any) -> None:
        """Fail as transformers 4 does, whichever is installed, since the pin records one result for both."""
        raise ValueError("Tokenizer class TokenizersBackend does not exist or is not currently imported.")

    def loads(base: Sample) -> bool:
        saved = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<unk>"]}
        sample = samples.byte_level(base).with_json("tokenizer_config.json", **saved)
        return "tokenizer.ggml.tokens" in sample.with_hooks({TARGET: as_version_4}).convert(upstream).metadata

    return loads(samples.llama()) and loads(samples.nemotron_h())


PATCH = Patch(status=Pending(), applies=has_tokenizer_json, hooks={TARGET: load_as_saved}, fixed=fixed)
