"""Reads a checkpoint's tokenizer into a `Vocabulary`, from every file that holds a part of it."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from portkit.checkpoint.tokenizer import wordpiece
from portkit.errors import InputError, first_line

MOST_TOKENS = 10_000_000
OTHER_FILES = "tokenizer_config.json or added_tokens.json"
FOLLOW_THEIR_CONFIG = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer", "GPTNeoXTokenizer")
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}


@dataclass(frozen=True)
class Pairing:
    """The special token ids before, between and after a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type: int


@dataclass(frozen=True)
class Vocabulary:
    kind: str  # "byte-level", "sentencepiece" or "other"
    text: str | None  # tokenizer.json, or its equivalent built from vocab.txt
    rules: dict[str, Any]  # tokenizer.json without its tokens and merges, which take seconds to load
    added: tuple[dict[str, Any], ...]  # in tokenizer.json's form, by id
    base_size: int  # of the vocabulary without added tokens
    stops: tuple[int, ...]  # the ids that end generation, the tokenizer's own first
    templates: dict[str, str]
    named: dict[str, str] = field(default_factory=dict)  # the special tokens that a template can name, as pad_token

    @property
    def size(self) -> int:
        return max([self.base_size, *(token["id"] + 1 for token in self.added)])

    @property
    def algorithm(self) -> str | None:
        """The model type, such as BPE or Unigram. Older files don't state it, so it is inferred from their keys."""
        model = self.rules.get("model", {})
        inferred = "Unigram" if "unk_id" in model else "WordPiece" if "max_input_chars_per_word" in model else "BPE"
        return str(model.get("type") or inferred) if self.text else None

    def document(self) -> dict[str, Any]:
        """Return a fresh copy of tokenizer.json with every added token, and with truncation and padding off."""
        assert self.text is not None
        document: dict[str, Any] = json.loads(self.text)
        return document | {"added_tokens": [dict(token) for token in self.added], "truncation": None, "padding": None}

    @cached_property
    def tokenizer(self) -> Any:
        return build_tokenizer(self.document())

    def wrapping(self) -> tuple[list[int], list[int]]:
        """Return the special token ids that the tokenizer puts before and after a text."""
        encoding = bare_tokenizer(post_processor=self.rules.get("post_processor")).encode("a")
        own = [i for i, added in enumerate(encoding.special_tokens_mask) if not added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def pairing(self) -> Pairing:
        encoding = bare_tokenizer(post_processor=self.rules.get("post_processor")).encode("a", "a")
        own, ids = [i for i, added in enumerate(encoding.special_tokens_mask) if not added], encoding.ids
        if len(own) != 2:
            return Pairing(ids, [], [], 0)
        return Pairing(ids[: own[0]], ids[own[0] + 1 : own[1]], ids[own[1] + 1 :], encoding.type_ids[own[1]])

    def folding(self) -> tuple[bool, bool]:
        """Return whether the tokenizer lowercases, and whether it strips accents."""
        return wordpiece.folding(bare_tokenizer(normalizer=self.rules.get("normalizer")).normalizer)


def build_tokenizer(document: dict[str, Any]) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(json.dumps(document))
    except Exception as error:
        raise InputError(
            f"tokenizer.json is not a valid tokenizer ({first_line(error)}). Download it again."
        ) from error


def bare_tokenizer(**components: Any) -> Any:
    """Build a tokenizer with these components, whose only token is "a"."""
    return build_tokenizer({"version": "1.0", "model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}, **components})


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return a normalizer, pre-tokenizer or post-processor as a flat list of steps."""
    if not component or not isinstance(component, dict):
        return []
    if component.get("type") != "Sequence":
        return [component]
    inner = component.get("pretokenizers") or component.get("normalizers") or component.get("processors") or []
    return [step for each in inner for step in steps(each)]


def with_steps(document: dict[str, Any], normalizers: list[Any], pre_tokenizers: list[Any]) -> dict[str, Any]:
    """Return the tokenizer.json `document` with these steps in place of its own."""
    return document | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
    }


def read_vocabulary(documents: dict[str, Any], texts: dict[str, str], settings: dict[str, Any]) -> Vocabulary:
    config, tokenizer = documents.get("tokenizer_config.json", {}), documents.get("tokenizer.json")
    text = texts.get("tokenizer.json")
    if "tokenizer.json" not in documents and "vocab.txt" in texts:
        with suppress(KeyError, TypeError, AttributeError):  # a malformed config is reported below
            text = wordpiece.from_word_list(texts["vocab.txt"], config, _read_special_tokens(documents, config))
        tokenizer = json.loads(text) if text else None
    if tokenizer and _lowers_case_first(documents):
        normalizers = [{"type": "Lowercase"}, *steps(tokenizer.get("normalizer"))]
        text = json.dumps(tokenizer := tokenizer | {"normalizer": {"type": "Sequence", "normalizers": normalizers}})
    try:
        kind, ids = _kind(tokenizer) if tokenizer is not None else ("other", {})
        listed = (tokenizer or {}).get("added_tokens") or []
        added = {token["id"]: FLAGS | token for token in listed}
        base_size = max((i + 1 for i in ids.values() if i not in added), default=0)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"tokenizer.json is not a valid tokenizer (at {error}). Download it again.") from error
    try:
        _add_from_other_files(added, documents, config)
        eos = _content(config.get("eos_token") or documents.get("special_tokens_map.json", {}).get("eos_token"))
        eos_id = next((i for i, token in added.items() if token["content"] == eos), ids.get(eos))
        templates, named = _templates(documents, texts, config), _read_special_tokens(documents, config)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"tokenizer_config.json: an added token, eos_token or chat_template is malformed (at {error}). Fix it."
        ) from error
    if (highest := max([base_size - 1, *added])) >= MOST_TOKENS:
        where = "tokenizer.json" if highest < base_size or any(t["id"] == highest for t in listed) else OTHER_FILES
        raise InputError(f"{where} has the token id {highest:,}, past the limit of {MOST_TOKENS:,}. Fix it.")
    eos_entries = [eos_id, documents["config.json"].get("eos_token_id") if "config.json" in documents else None]
    eos_entries += [settings.get("eos_token_id"), documents.get("generation_config.json", {}).get("eos_token_id")]
    flat = [i for entry in eos_entries for i in (entry if isinstance(entry, list) else [entry])]
    stops = tuple(dict.fromkeys(i for i in flat if type(i) is int and i >= 0))
    tokens = tuple(added[i] for i in sorted(added))
    vocabulary = Vocabulary(kind, text, _rules(tokenizer), tokens, base_size, stops, templates, named)
    return _wrapped_as_trained(vocabulary, config) if "modules.json" in documents and text else vocabulary


def _wrapped_as_trained(vocabulary: Vocabulary, config: dict[str, Any]) -> Vocabulary:
    """Return an embedder's vocabulary with the EOS, and the BOS, that only tokenizer_config.json asks for.

    transformers 4 added them for some classes, whatever tokenizer.json said. Version 5 neither adds nor saves them.
    """
    if not config.get("add_eos_token") or not str(config.get("tokenizer_class")).startswith(FOLLOW_THEIR_CONFIG):
        return vocabulary
    ids, (before, after) = {token["content"]: token["id"] for token in vocabulary.added}, vocabulary.wrapping()
    bos, eos = (vocabulary.named.get(f"{end}_token") for end in ("bos", "eos"))
    if after or eos not in ids:
        return vocabulary
    from tokenizers.processors import TemplateProcessing

    ends = [bos] * bool(config.get("add_bos_token", before) and bos in ids) + ["$A", eos]
    processor = TemplateProcessing(ends, special_tokens=[(each, ids[each]) for each in ends if each != "$A"])
    step = {"post_processor": json.loads(processor.__getstate__())}
    return replace(vocabulary, text=json.dumps(json.loads(str(vocabulary.text)) | step), rules=vocabulary.rules | step)


def _lowers_case_first(documents: dict[str, Any]) -> bool:
    """Return whether sentence-transformers lowercases the text itself, with its own do_lower_case option."""
    config = documents.get("sentence_bert_config.json")
    return "modules.json" in documents and isinstance(config, dict) and config.get("do_lower_case") is True


def _rules(tokenizer: dict[str, Any] | None) -> dict[str, Any]:
    if tokenizer is None:
        return {}
    model = {key: value for key, value in tokenizer["model"].items() if key not in ("vocab", "merges")}
    return {key: value for key, value in tokenizer.items() if key != "added_tokens"} | {"model": model}


def _kind(tokenizer: dict[str, Any]) -> tuple[str, dict[Any, int]]:
    model = tokenizer["model"]
    vocab = model["vocab"]
    ids = vocab if isinstance(vocab, dict) else {entry[0]: i for i, entry in enumerate(vocab)}
    if "merges" not in model:
        return "other", ids
    if any(step.get("type") == "ByteLevel" for step in steps(tokenizer.get("pre_tokenizer"))):
        return "byte-level", ids
    return "sentencepiece" if model.get("byte_fallback") and "▁" in ids else "other", ids


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _add_from_other_files(added: dict[int, dict[str, Any]], documents: dict[str, Any], config: dict[str, Any]) -> None:
    """Put the added tokens from other tokenizer files into `added`. tokenizer.json wins where they disagree."""
    named = set()
    for key, value in (documents.get("special_tokens_map.json", {}) | config).items():
        if key.endswith("_token") and isinstance(value, (str, dict)):
            named.add(_content(value))
        elif key.endswith("_special_tokens") and isinstance(value, (list, dict)):
            named.update(map(_content, value.values() if isinstance(value, dict) else value))
    others = [token | {"id": int(i)} for i, token in (config.get("added_tokens_decoder") or {}).items()]
    for text, i in documents.get("added_tokens.json", {}).items():
        others.append({"id": int(i), "content": text, "special": text in named})
    known = {token["content"] for token in added.values()}
    for token in others:
        if token["id"] not in added and token["content"] not in known:
            added[token["id"]] = {key: token.get(key, FLAGS.get(key)) for key in ("id", "content", *FLAGS)}
            known.add(token["content"])


def _read_special_tokens(documents: dict[str, Any], config: dict[str, Any]) -> dict[str, str]:
    """Return the special tokens. As in transformers, special_tokens_map.json wins unless the config lists tokens."""
    token_map = documents.get("special_tokens_map.json", {})
    merged = token_map | config if "added_tokens_decoder" in config else config | token_map
    extra = merged.get("extra_special_tokens")
    merged = {key: value for key, value in merged.items() if key.endswith("_token")} | (
        extra if isinstance(extra, dict) else {}
    )
    return {key: _content(value) for key, value in merged.items() if isinstance(value, (str, dict))}


def _templates(documents: dict[str, Any], texts: dict[str, str], config: dict[str, Any]) -> dict[str, str]:
    files = {
        PurePosixPath(name).stem: text
        for name, text in texts.items()
        if name.startswith("additional_chat_templates/") and name.endswith(".jinja")
    }
    saved = texts.get("chat_template.jinja") or documents.get("chat_template.json", config).get("chat_template") or []
    if isinstance(saved, list):
        saved = {entry["name"]: entry["template"] for entry in saved}
    templates = ({"default": saved} if isinstance(saved, str) else saved) | files
    return dict(sorted(templates.items()))
