"""Computes the token ids that a correct GGUF must give, from tokenizer.json with the tokenizers library."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.tokenizer import splitting, wordpiece
from portkit.checkpoint.tokenizer.probes import EDGES, PROBES, spelled_pieces
from portkit.checkpoint.tokenizer.sentencepiece import adds_space, marks_spaces, merges_spaces, pieces_merged_wrongly
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary, build_tokenizer, steps, with_steps
from portkit.verification.oracle import Concession, TokenProbe, Tokens, digest

IN_FULL_CONTEXT = 64
MOST_PROBED = 1024  # added tokens. It is capped because llama.cpp searches every text fragment for each one.
ADDED_KINDS = (2, 3, 4)  # the token types that llama.cpp searches for


def merges_of(document: dict[str, Any]) -> list[str]:
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in document["model"]["merges"]]


def expect_ids(vocabulary: Vocabulary, texts: list[str]) -> list[TokenProbe]:
    views = [(reason, build_tokenizer(view)) for reason, view in _runtime_views(vocabulary)]
    probes = []
    for text in texts:
        ids = vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
        others = [(reason, view.encode(text, add_special_tokens=False).ids) for reason, view in views]
        concessions = [Concession(reason=reason, ids=other) for reason, other in others if other != ids]
        probes.append(TokenProbe(text=text, ids=ids, concessions=concessions))
    return probes


def expect_tokens(checkpoint: Checkpoint, rows: int | None = None, most_added: int = MOST_PROBED) -> Tokens:
    """Return what the tokens check expects. `rows` overrides the checkpoint's vocabulary size."""
    vocabulary = checkpoint.vocabulary
    assert vocabulary
    rows = rows or checkpoint.settings.get("vocab_size") or vocabulary.size
    templates = {re.sub(r"[^A-Za-z0-9]", "_", name): digest([text]) for name, text in vocabulary.templates.items()}
    stops = [stop for stop in vocabulary.stops if stop < rows]
    if vocabulary.text is None:
        return Tokens(stops=stops, templates=templates)
    added = [token["content"] for token in vocabulary.added if token["id"] < rows]
    if len(added) > most_added:
        added = [added[i * (len(added) - 1) // (most_added - 1)] for i in range(most_added)]
    contexts = [f"a{text}b {text}\n{text}{text} c" for text in added[:IN_FULL_CONTEXT]]
    texts = ["\n".join(PROBES), EDGES, *(["\n".join([*contexts, "a".join(added[IN_FULL_CONTEXT:])])] if added else [])]
    document = vocabulary.document()
    ordinary: dict[int, str] = {}
    if vocabulary.kind != "other":
        taken = {token["id"] for token in vocabulary.added}
        ordinary = dict(sorted((i, text) for text, i in document["model"]["vocab"].items() if i not in taken))
    runs = [[i for _, i in run] for _, run in groupby(enumerate(ordinary), lambda pair: pair[1] - pair[0])]
    return Tokens(
        probes=expect_ids(vocabulary, texts),
        bos=next(iter(vocabulary.wrapping()[0]), None),
        stops=stops,
        templates=templates,
        merges_sha256=digest(merges_of(document)) if vocabulary.kind == "byte-level" else None,
        ordinary_spans=[(run[0], run[-1] + 1) for run in runs],
        ordinary_sha256=digest(ordinary.values()) if ordinary else None,
        without_rows=[token["content"] for token in vocabulary.added if token["id"] >= rows][:20],
    )


def probe_own_pieces(vocabulary: Vocabulary) -> list[TokenProbe]:
    """Return a probe of a SentencePiece vocabulary's own pieces. Its scores, unlike merges, can't be compared whole."""
    if vocabulary.kind != "sentencepiece":
        return []
    ids = vocabulary.document()["model"]["vocab"]
    pieces = [*sorted(ids, key=ids.get), *pieces_merged_wrongly(vocabulary)]
    return expect_ids(vocabulary, [spelled_pieces(pieces)])


def with_odd_tokens(expected: Tokens, vocabulary: Vocabulary, metadata: dict[str, Any]) -> Tokens:
    """Add a probe for added tokens whose text or type in the file looks wrong, if there are too many to probe all."""
    if len(vocabulary.added) <= MOST_PROBED or not expected.probes:
        return expected
    pieces, kinds = (metadata.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    odd = [
        token["content"]
        for token in vocabulary.added
        if (i := token["id"]) < min(len(pieces), len(kinds))
        if pieces[i] != token["content"] or kinds[i] not in ADDED_KINDS
    ]
    return expected.model_copy(
        update={"probes": expected.probes + expect_ids(vocabulary, ["a".join(odd[:MOST_PROBED])])}
    )


def _runtime_views(vocabulary: Vocabulary) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield variants of tokenizer.json that mimic llama.cpp's limitations, which no GGUF can avoid, with reasons."""
    view, reasons = vocabulary.document(), []
    if vocabulary.kind == "sentencepiece":
        normalizers, splitters = steps(view.get("normalizer")), steps(view.get("pre_tokenizer"))
        own: list[Any] = [{"type": "Prepend", "prepend": "▁"}] * adds_space(view)
        own += [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        if adds_space(view):
            view["added_tokens"] = [token | {"normalized": False} for token in view["added_tokens"]]
            reasons.append("its SentencePiece always adds a space, after an added token and before a leading space too")
        if any(step["type"] == "Metaspace" and step.get("split", True) for step in splitters):
            reasons.append("its SentencePiece doesn't split a run of spaces before merging")
        others = [[step for step in each if not marks_spaces(step)] for each in (normalizers, splitters)]
        view = with_steps(view, others[0] + own, others[1])
    rules = splitting.identify(view["pre_tokenizer"]) if vocabulary.kind == "byte-level" else None
    if rules and (rules.published or rules.in_the_runtime() != rules.patterns):
        view["pre_tokenizer"] = splitting.pre_tokenizer(rules.in_the_runtime())
        reasons.append(f"its {rules.names[0]} rule only comes close to this one")
    if vocabulary.kind == "byte-level" and [step["type"] for step in steps(view.get("normalizer"))] == ["NFC"]:
        view["normalizer"] = None
        reasons.append("it doesn't compose accents (NFC), so decomposed text splits otherwise")
    if vocabulary.algorithm == "WordPiece":
        view = wordpiece.as_the_runtime(view, steps(view.get("normalizer")), *vocabulary.folding())
        reasons.append("its WordPiece folds some letters otherwise, as in Korean and Hindi")
        splits = any(step.get("handle_chinese_chars") for step in steps(vocabulary.rules.get("normalizer")))
        reasons += ["it always takes Chinese characters one by one, and drops control characters"] * (not splits)
        reasons += ["it finds an added word only where it stands alone"] * any(map(wordpiece.is_word, vocabulary.added))
    if vocabulary.algorithm == "Unigram" and merges_spaces(vocabulary):
        strip = {"type": "Strip", "strip_left": False, "strip_right": True}
        view["normalizer"] = {"type": "Sequence", "normalizers": [*steps(view.get("normalizer")), strip]}
        reasons.append("its Unigram drops a space at the end of a text, or before an added token")
    if reasons:
        yield ", and ".join(reasons), view
    flags = ("lstrip", "rstrip", "single_word")
    if any(token[flag] for token in vocabulary.added for flag in flags):
        plain = [token | dict.fromkeys(flags, False) for token in view["added_tokens"]]
        reasons.append("GGUF doesn't record an added token's lstrip, rstrip or single_word")
        yield ", and ".join(reasons), view | {"added_tokens": plain}
