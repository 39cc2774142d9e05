"""Rebuilds a SentencePiece model from tokenizer.json."""

import base64
import re
from contextlib import suppress
from typing import Any

from portkit.checkpoint.tokenizer import splitting
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary, bare_tokenizer, build_tokenizer, steps, with_steps
from portkit.system.workspace import workspace

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
UNIGRAM = (
    "This is a Unigram vocabulary, and for this architecture llama.cpp would split texts by BPE, into other tokens. "
    "llama.cpp can't run this tokenizer."
)


def adds_space(document: dict[str, Any]) -> bool:
    """Return whether the tokenizer.json `document` prepends a space to a text."""
    for step in steps(document.get("normalizer")) + steps(document.get("pre_tokenizer")):
        if step["type"] == "Prepend":
            return True
        if step["type"] == "Metaspace":
            return bool(step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True))
    return False


def marks_spaces(step: dict[str, Any]) -> bool:
    """Return whether a step only prepends a space or spells spaces as ▁, which llama.cpp's SentencePiece does too."""
    replaces = step["type"] == "Replace" and (step.get("pattern"), step.get("content")) == ({"String": " "}, "▁")
    return replaces or step["type"] == "Metaspace" or (step["type"] == "Prepend" and step.get("prepend") in ("▁", " "))


def lacking_steps(vocabulary: Vocabulary) -> list[str]:
    """Return the other steps of a SentencePiece BPE vocabulary, if they change the tokens of any test text."""
    parts = {part: steps(vocabulary.rules.get(part)) for part in ("normalizer", "pre_tokenizer")}
    if not (others := [step for each in parts.values() for step in each if not marks_spaces(step)]):
        return []
    without = with_steps(vocabulary.document(), *(list(filter(marks_spaces, each)) for each in parts.values()))
    source, runtime, texts = vocabulary.tokenizer, build_tokenizer(without), splitting.trial_texts(others)
    is_same = all(source.encode(text).ids == runtime.encode(text).ids for text in texts)
    return [] if is_same else [step["type"] for step in others]


def pieces_merged_wrongly(vocabulary: Vocabulary) -> list[str]:
    """Return the pieces that llama.cpp would form and the merges don't: it joins any two that spell a third."""
    model, added = vocabulary.document()["model"], {token["content"] for token in vocabulary.added}
    tokenize = vocabulary.tokenizer.model.tokenize
    splits = {piece: [token.value for token in tokenize(piece)] for piece in model["vocab"] if piece not in added}
    return [piece for piece, parts in splits.items() if len(parts) == 2 and "".join(parts) == piece]


def is_unigram(model: bytes) -> bool:
    """Return whether these are the bytes of a tokenizer.model that sentencepiece runs as Unigram."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    with suppress(Exception):  # it has another format
        return bool(schema.ModelProto.FromString(model).trainer_spec.model_type == schema.TrainerSpec.UNIGRAM)
    return False


def rebuild(vocabulary: Vocabulary) -> bytes:
    """Return a tokenizer.model whose scores make llama.cpp merge in the order of the vocabulary's merges."""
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


def merges_spaces(vocabulary: Vocabulary) -> bool:
    """Return whether the vocabulary's tokenizer collapses a run of spaces into one."""
    rules = bare_tokenizer(**{part: vocabulary.rules.get(part) for part in ("normalizer", "pre_tokenizer")})
    text = rules.normalizer.normalize_str("a   a") if rules.normalizer else "a   a"
    pieces = [piece for piece, _ in rules.pre_tokenizer.pre_tokenize_str(text)] if rules.pre_tokenizer else [text]
    return len("".join(pieces).lstrip("▁ ")) <= len("a a")


def unapplied(vocabulary: Vocabulary) -> list[str]:
    """Return the steps of a Unigram vocabulary that change ordinary text, and that llama.cpp can't apply."""
    changing = ("Lowercase", "StripAccents", "BertNormalizer", "ByteLevel", "BertPreTokenizer", "Digits", "Punctuation")
    all_steps = steps(vocabulary.rules.get("normalizer")) + steps(vocabulary.rules.get("pre_tokenizer"))
    return [step["type"] for step in all_steps if step["type"] in changing]


def _character_map(document: dict[str, Any]) -> bytes:
    """Return the precompiled charsmap, llama.cpp's only Unigram normalization. Other white space must be mapped."""
    import sentencepiece
    from sentencepiece import sentencepiece_model_pb2 as schema

    by_type = {step["type"]: step for step in steps(document.get("normalizer")) + steps(document.get("pre_tokenizer"))}
    if charsmap := by_type.get("Precompiled", {}).get("precompiled_charsmap"):
        return base64.b64decode(charsmap)
    splits = "WhitespaceSplit" in by_type
    if not splits and "NFKC" not in by_type:
        return b""
    with workspace() as scratch:
        spaces = (code for code in range(0x3001) if chr(code).isspace() and code not in range(0x1C, 0x21))
        (table := scratch / "spaces.tsv").write_text("".join(f"{code:X}\t20\n" for code in spaces), newline="")
        rule: dict[str, Any] = (
            {"rule_name": "nmt_nfkc" if splits else "nfkc"} if "NFKC" in by_type else {"rule_tsv": str(table)}
        )
        sentencepiece.set_min_log_level(2)
        built = sentencepiece.SentencePieceNormalizer(**rule).serialized_model_proto()
    return bytes(schema.ModelProto.FromString(built).normalizer_spec.precompiled_charsmap)


def rebuild_unigram(vocabulary: Vocabulary, rows: int) -> bytes:
    """Return a tokenizer.model with the vocabulary's pieces, ids and scores, cut to the embedding's `rows`."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    document, proto, kinds = vocabulary.document(), schema.ModelProto(), schema.ModelProto.SentencePiece
    proto.trainer_spec.model_type = schema.TrainerSpec.UNIGRAM
    proto.normalizer_spec.add_dummy_prefix = adds_space(document)
    proto.normalizer_spec.remove_extra_whitespaces = merges_spaces(vocabulary)
    proto.normalizer_spec.precompiled_charsmap = _character_map(document)
    special = {token["id"] for token in vocabulary.added if token["special"]}
    unknown = document["model"].get("unk_id") or 0
    for number, (text, score) in enumerate(document["model"]["vocab"][:rows]):
        kind = kinds.UNKNOWN if number == unknown else kinds.CONTROL if number in special else kinds.NORMAL
        proto.pieces.add(piece=text, score=score, type=kind)
    return bytes(proto.SerializeToString())


def agrees(vocabulary: Vocabulary, model: bytes) -> bool:
    """Return whether the tokenizer.model in `model` gives the vocabulary's ordinary tokens the same ids."""
    from sentencepiece import sentencepiece_model_pb2 as schema

    try:
        pieces = [piece.piece for piece in schema.ModelProto.FromString(model).pieces]
    except Exception:
        return False
    added = {token["id"] for token in vocabulary.added}
    ordinary = ((text, i) for text, i in vocabulary.document()["model"]["vocab"].items() if i not in added)
    return all(i < len(pieces) and pieces[i] == text for text, i in ordinary)
