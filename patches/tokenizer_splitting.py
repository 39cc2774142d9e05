"""Upstream identifies a pre-tokenizer by a hash of token ids, which can mislead or break on one added token."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from portkit.patching import (
    Checkpoint,
    InputError,
    Original,
    Patch,
    Pending,
    Upstream,
    Vocabulary,
    current,
    samples,
    sentencepiece,
    splitting,
    stand_aside,
    vocabulary_from,
)

TARGET = "TextModel.get_vocab_base_pre"


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    return checkpoint.vocabulary is not None


def name_by_hash(original: Original, tokenizer: Any) -> str | None:
    with suppress(NotImplementedError):
        return str(original(tokenizer))
    return None


def runtime_knows(name: str) -> bool:
    return f'tokenizer_pre == "{name}"' in current().upstream.runtime_source("src/llama-vocab.cpp")


def name_by_rules(vocabulary: Vocabulary, hashed: str | None, hash_as_saved: Callable[[], str | None]) -> str:
    document = vocabulary.rules
    known = {name for rules in splitting.TABLE for name in (*rules.merging[:1], *rules.whole_words[:1])}
    if not splitting.normalizer_is_supported(vocabulary):
        if not hash_as_saved():
            raise no_match("normalizer", document["normalizer"])
        current().findings.refuse(
            f"llama.cpp doesn't apply tokenizer.json's normalizer, {json.dumps(document['normalizer'])[:300]}, so "
            "texts would get other tokens. Override this only if you apply it to your texts yourself.",
            "tokenizer",
        )
    if (rules := splitting.identify(document["pre_tokenizer"])) is None:
        if (guess := hash_as_saved()) and guess not in known:  # a rarer family, which only upstream knows
            current().findings.warn(f"The pre-tokenizer {guess} is llama.cpp's guess, which only the proof checks.")
            return guess
        raise no_match("splitting rule", document["pre_tokenizer"])
    exact = rules.whole_words if document["model"].get("ignore_merges") else rules.merging
    if hashed not in rules.names:
        hashed = guess if (guess := hash_as_saved()) in rules.names else None
    if hashed in exact:
        return str(hashed)
    names = [name for name in exact if runtime_knows(name)]
    others = [name for name in (hashed, *rules.names) if name and runtime_knows(name)]
    # Where it makes no difference, the name that upstream chose, or the best known one, loads in more runtimes.
    if others and (hashed or not names or "inkling2" in names) and splitting.merges_reach_every_token(vocabulary):
        return others[0]
    if names:
        return names[0]
    if hashed:
        current().findings.refuse(
            f"llama.cpp's {hashed} doesn't follow ignore_merges, so rare words would get other tokens.", "tokenizer"
        )
        return hashed
    raise no_match("splitting rule with this ignore_merges", document["pre_tokenizer"])


def no_match(what: str, rule: Any) -> InputError:
    return InputError(
        f"llama.cpp has no equivalent of tokenizer.json's {what}: {json.dumps(rule, ensure_ascii=False)[:900]}. "
        "You can try the nearest with --pre-tokenizer NAME. If you accept different tokens, give --no-verify too."
    )


def as_its_class_builds_it(tokenizer: Any) -> Vocabulary | None:
    """Return the vocabulary of a bare vocab.json and merges.txt, whose rules only the tokenizer's class has."""
    checkpoint, backend = current().checkpoint, getattr(tokenizer, "backend_tokenizer", None)
    built = backend and vocabulary_from(checkpoint, checkpoint.texts | {"tokenizer.json": backend.to_str()})
    return built if built and built.kind == "byte-level" else None


def identify(original: Original, model: Any, tokenizer: Any) -> str:
    session = current()
    vocabulary, hashed = session.checkpoint.vocabulary, name_by_hash(original, tokenizer)
    assert vocabulary
    if name := session.pre_tokenizer:
        if not runtime_knows(name) and name != hashed and vocabulary.algorithm != "WordPiece":
            common = ", ".join(rules.names[0] for rules in splitting.TABLE)
            raise InputError(f"llama.cpp has no pre-tokenizer named {name}. The common ones: {common}.")
    elif vocabulary.kind == "byte-level":
        # transformers 5 rebuilds a tokenizer from its class, so what upstream hashes may not be the file.
        as_saved = SimpleNamespace(encode=lambda text: vocabulary.tokenizer.encode(text).ids)
        name = name_by_rules(vocabulary, hashed, partial(name_by_hash, original, as_saved))
    elif hashed:
        name = hashed
    elif vocabulary.algorithm == "WordPiece":
        name = "default"  # the runtime's WordPiece has one rule, whatever the name
    elif vocabulary.algorithm == "Unigram":
        raise InputError(sentencepiece.UNIGRAM)
    elif not vocabulary.text and (built := as_its_class_builds_it(tokenizer)):
        name = name_by_rules(built, None, lambda: None)
    else:
        raise no_match("splitting rule", vocabulary.rules.get("pre_tokenizer", "it is missing"))
    if name == hashed:
        stand_aside()
    return name


def fixed(upstream: Upstream) -> bool:
    def name_for(patterns: tuple[str, ...], whole_words: bool = False) -> object:
        sample = samples.byte_level(samples.llama(vocab_size=samples.TOKENS + 1), ignore_merges=whole_words)
        sample = sample.with_json("tokenizer.json", pre_tokenizer=splitting.pre_tokenizer(patterns))
        sample = samples.with_added(sample, {"🚀": False}).with_hooks({TARGET: None})
        return sample.convert(upstream).metadata.get("tokenizer.ggml.pre")

    merging = (name_for(rules.patterns) in rules.merging for rules in splitting.TABLE if rules.merging)
    whole = (name_for(rules.patterns, True) in rules.whole_words for rules in splitting.TABLE if rules.whole_words)
    return all(merging) and all(whole) and name_for((r"\p{N}{1,5}|\p{L}+",)) is None  # no guess at an unknown rule


PATCH = Patch(status=Pending(), applies=has_vocabulary, hooks={TARGET: identify}, fixed=fixed)
