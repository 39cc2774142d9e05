"""Builds BERT's WordPiece tokenizer from vocab.txt, and models how llama.cpp's version of it differs."""

import json
import re
from typing import Any

CLASSES = re.compile(r"(Distil|Mobile|Squeeze)?BertTokenizer(Fast)?")
FOLDING = ("BertNormalizer", "Lowercase", "NFD", "StripAccents")
NAMED = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}


def from_word_list(words: str, config: dict[str, Any], named: dict[str, str]) -> str | None:
    """Return the tokenizer.json that transformers builds from vocab.txt, or None if the tokenizer is not BERT's.

    `words` is the text of vocab.txt, `config` is tokenizer_config.json, and `named` holds the special tokens.
    """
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
    """Return whether a `tokenizers` normalizer lowercases, and whether it strips accents."""
    text = normalizer.normalize_str("Aé") if normalizer else "Aé"
    return "a" in text, text.endswith("e")


def is_word(token: dict[str, Any]) -> bool:
    """Return whether an added token is best stored as an ordinary word, which llama.cpp matches in any case."""
    return not token["special"] and token["content"].isalnum() and token["content"].isascii() and token["normalized"]


def as_the_runtime(document: dict[str, Any], own: list[dict[str, Any]], lowers: bool, strips: bool) -> dict[str, Any]:
    """Return the tokenizer.json `document` changed to act like llama.cpp. `own` are its normalizer's steps.

    `lowers` and `strips` come from `folding`.
    llama.cpp keeps only a decomposed letter's first part, treats every mark as an accent, and has no word length limit.
    """
    marks = {"type": "Replace", "pattern": {"Regex": "[\\p{M}\u1160-\u11ff]"}, "content": ""}
    rest = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": False}
    dotted = {"type": "Replace", "pattern": {"String": "İ"}, "content": "i"}  # it lowercases to a single letter
    # Any other step stays, so that a difference that it causes isn't excused as this known limit.
    steps: list[Any] = [step for step in own if step["type"] not in FOLDING]
    steps += [{"type": "NFD"}, marks] * strips + [dotted] * lowers + [rest | {"lowercase": lowers}]
    words = {token["content"]: token["id"] for token in document["added_tokens"] if is_word(token)}
    return document | {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "model": document["model"] | {"max_input_chars_per_word": 10**6, "vocab": document["model"]["vocab"] | words},
        "added_tokens": [token | {"normalized": False} for token in document["added_tokens"] if not is_word(token)],
    }
