"""transformers 4 fails on a tokenizer that version 5 saved: `Tokenizer class TokenizersBackend does not exist`."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, current, stand_aside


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


PATCH = Patch(
    status=Pending(), applies=has_tokenizer_json, hooks={"transformers.AutoTokenizer.from_pretrained": load_as_saved}
)
