"""BERT's sort of tokenizer: what tokenizer.json says of it, and what llama.cpp makes of it."""

import json
import re
from typing import Any

CLASSES = re.compile(r"(Distil|Mobile|Squeeze)?BertTokenizer(Fast)?")
NAMED = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}


def from_word_list(words: str, config: dict[str, Any], named: dict[str, str]) -> str | None:
    """The tokenizer.json that transformers makes of a vocab.txt, or None if it is not BERT's."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    ids = {word: number for number, word in enumerate(words.removesuffix("\n").split("\n"))}
    names = {role: named.get(f"{role}_token", usual) for role, usual in NAMED.items()}
    if not CLASSES.fullmatch(str(config.get("tokenizer_class") or "BertTokenizer")) or not all(
        names[role] in ids for role in ("unk", "sep", "cls")
    ):
        return None
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=names["unk"]))
    accents = config.get("strip_accents")
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(config.get("tokenize_chinese_chars", True)),
        strip_accents=None if accents is None else bool(accents),
        lowercase=bool(config.get("do_lower_case", True)),
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(*((names[role], ids[names[role]]) for role in ("sep", "cls")))
    tokenizer.add_special_tokens([name for name in names.values() if name in ids])
    return json.dumps(json.loads(tokenizer.to_str()))


def folding(normalizer: Any) -> tuple[bool, bool]:
    """Whether one of tokenizers' normalizers lowers case, and whether it strips accents."""
    text = normalizer.normalize_str("Aé") if normalizer else "Aé"
    return "a" in text, text.endswith("e")


def is_word(token: dict[str, Any]) -> bool:
    """An added token that llama.cpp finds best as an ordinary word, in whichever case it is written."""
    return not token["special"] and token["content"].isalnum() and token["content"].isascii() and token["normalized"]


def as_the_runtime(document: dict[str, Any], lowers: bool, strips: bool) -> dict[str, Any]:
    """llama.cpp keeps only the first part of a decomposed letter, takes every mark for an accent, and has no limit."""
    marks = {"type": "Replace", "pattern": {"Regex": "[\\p{M}\u1160-\u11ff]"}, "content": ""}
    rest = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": False}
    dotted = {"type": "Replace", "pattern": {"String": "İ"}, "content": "i"}  # it lowers one letter to one
    steps = [{"type": "NFD"}, marks] * strips + [dotted] * lowers + [rest | {"lowercase": lowers}]
    words = {token["content"]: token["id"] for token in document["added_tokens"] if is_word(token)}
    return document | {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": document["model"] | {"max_input_chars_per_word": 10**6, "vocab": document["model"]["vocab"] | words},
        "added_tokens": [token | {"normalized": False} for token in document["added_tokens"] if not is_word(token)],
    }
