"""Tokenizes as the source does when it has no tokenizer.json, in transformers and sentencepiece. For workers only."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.staging import stage
from portkit.checkpoint.tokenizer.probes import EDGES, PROBES, spelled_pieces

# transformers 4 added BOS for these unless the config said otherwise, and the models were trained so.
ADD_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")


@dataclass(frozen=True)
class Tokenized:
    tokenizer_json: str | None = None  # if transformers can write one
    ids: dict[str, list[int]] = field(default_factory=dict)  # by text, from the library of the vocabulary's own format
    bos: int | None = None


def tokenize(checkpoint: Checkpoint, scratch: Path, trust_remote_code: bool) -> Tokenized:
    """Return what is known of the checkpoint's tokenizer, which is nothing if it doesn't load or isn't trusted."""
    config = json.loads(checkpoint.texts.get("tokenizer_config.json", "{}"))
    if "auto_map" in config and not trust_remote_code:
        return Tokenized()
    folder = stage(replace(checkpoint, weights={}, derived=False), scratch / "vocabulary", trust_remote_code)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception:
        return Tokenized()
    if "add_bos_token" not in config and type(tokenizer).__name__.startswith(ADD_BOS):
        tokenizer.add_bos_token = True
    wrapped, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    bos = None if wrapped[: len(bare)] == bare else wrapped[0]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return Tokenized(backend.to_str(), _by_sentencepiece(folder / "tokenizer.model", config), bos)
    return Tokenized(None, {text: tokenizer.encode(text, add_special_tokens=False) for text in PROBES}, bos)


def _by_sentencepiece(path: Path, config: dict[str, Any]) -> dict[str, list[int]]:
    """transformers 5 rebuilds a SentencePiece model without its normalizer, so its ids alone could hide a fault."""
    with suppress(Exception):  # there is no such file, or it has another format
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
        if isinstance(config.get("add_prefix_space"), bool):
            model.normalizer_spec.add_dummy_prefix = config["add_prefix_space"]
        processor = SentencePieceProcessor(model_proto=model.SerializeToString())
        texts = (*PROBES, EDGES, spelled_pieces([each.piece for each in model.pieces]))
        return {text: processor.encode(text) for text in texts}
    return {}
