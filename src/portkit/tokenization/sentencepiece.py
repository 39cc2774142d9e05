"""Rebuilds a SentencePiece model from tokenizer.json."""

import re
from typing import Any

from portkit.tokenization.vocabulary import Vocabulary, steps

BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def adds_space(document: dict[str, Any]) -> bool:
    """Whether the tokenizer starts a text with a space."""
    for step in steps(document.get("normalizer")) + steps(document.get("pre_tokenizer")):
        if step["type"] == "Prepend":
            return True
        if step["type"] == "Metaspace":
            return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))
    return False


def rebuild(vocabulary: Vocabulary) -> bytes:
    """A tokenizer.model whose scores make llama.cpp merge in the order of tokenizer.json's merges."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    document = vocabulary.document()
    model, kinds = document["model"], schema.ModelProto.SentencePiece
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(model["merges"]):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    texts = {number: text for text, number in model["vocab"].items()}
    added = {token["id"]: token for token in vocabulary.added}
    unknown = model.get("unk_token") or "<unk>"
    proto = schema.ModelProto()
    proto.trainer_spec.model_type = schema.TrainerSpec.BPE
    proto.trainer_spec.byte_fallback = True
    proto.normalizer_spec.add_dummy_prefix = adds_space(document)
    proto.normalizer_spec.remove_extra_whitespaces = False
    for number in range(vocabulary.size):
        text = added[number]["content"] if number in added else texts.get(number)
        if text is None:
            text, kind = f"[PAD{number}]", kinds.UNUSED
        elif text == unknown:
            kind = kinds.UNKNOWN
        elif BYTE.fullmatch(text):
            kind = kinds.BYTE
        elif number in added:
            kind = kinds.CONTROL if added[number]["special"] else kinds.USER_DEFINED
        else:
            kind = kinds.NORMAL
        score = -ranks.get(text, len(model["merges"])) if kind == kinds.NORMAL else 0
        proto.pieces.add(piece=text, score=score, type=kind)
    if not any(piece.type == kinds.UNKNOWN for piece in proto.pieces):  # the format demands one, but nothing uses it
        proto.pieces.add(piece="[UNKNOWN]", type=kinds.UNKNOWN)
    return bytes(proto.SerializeToString())


def agrees(vocabulary: Vocabulary, model: bytes) -> bool:
    """Whether a tokenizer.model gives tokenizer.json's ordinary tokens the same ids."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    try:
        pieces = [piece.piece for piece in schema.ModelProto.FromString(model).pieces]
    except Exception:
        return False
    added = {token["id"] for token in vocabulary.added}
    ordinary = ((text, i) for text, i in vocabulary.document()["model"]["vocab"].items() if i not in added)
    return all(i < len(pieces) and pieces[i] == text for text, i in ordinary)
