"""Identifies a byte-level tokenizer by how it splits text, and names the llama.cpp pre-tokenizer that does the same."""

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from portkit.checkpoint.tokenizer.probes import EDGES, PROBES, random_texts
from portkit.checkpoint.tokenizer.vocabulary import Vocabulary, bare_tokenizer, build_tokenizer, steps


@dataclass(frozen=True)
class Rules:
    """Patterns that are applied in turn, each splitting the pieces of the one before."""

    patterns: tuple[str, ...]
    merging: tuple[str, ...]  # llama.cpp's names that always apply the merges; the first is preferred
    whole_words: tuple[str, ...] = ()  # its names that skip the merges for a piece that is in the vocabulary
    published: dict[str, Any] | None = None  # the family's own rule, where llama.cpp's only comes close to it

    @property
    def names(self) -> tuple[str, ...]:
        return self.merging + self.whole_words

    def in_the_runtime(self) -> tuple[str, ...]:
        patterns = self.patterns
        for written, read in AS_READ.items():
            patterns = tuple(pattern.replace(written, read) for pattern in patterns)
        return patterns


SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
CJK, MARKS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]", "[!-/:-~！-／：-～‘-‟\u3000-。]"
# To llama.cpp, every letter outside ASCII is both upper and lower case, and no range contains a space outside ASCII.
AS_READ = {
    UPPER: r"(?:(?=[\p{L}\p{M}])[^a-z])",
    LOWER: r"(?:(?=[\p{L}\p{M}])[^A-Z])",
    CJK: rf"(?:(?!\s){CJK})",
    MARKS: rf"(?:(?!\s){MARKS})",
}
DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + SPACES
)
CASED_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
DEEPSEEK_LLM = (r"[\r\n]", rf"\s?[{CASED_LETTERS}]+", rf"\s?{MARKS}+", r"\s+$", f"{CJK}+")


def _words(digits: str) -> str:
    return rf"{SUFFIX}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def _cased_words(suffix: str, digits: str) -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{suffix}|{LEAD}{UPPER}+{LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def pre_tokenizer(patterns: tuple[str, ...]) -> dict[str, Any]:
    """Return the patterns as a pre-tokenizer in tokenizer.json's format."""
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}


FALCON = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Punctuation", "behavior": "Contiguous"},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        {"type": "Digits", "individual_digits": False},
        {"type": "Split", "pattern": {"Regex": "[0-9][0-9][0-9]"}, "behavior": "Isolated", "invert": False},
    ],
}
TABLE = (
    Rules((GPT2,), ("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "granite-docling", "exaone4", "gigachat",
                    "a.x-4.0", "mellum", "modern-bert", "roberta-bpe", "jina-v2-code", "jina-v2-es", "jina-v2-de")),
    Rules((r"\p{N}", GPT2), ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b",
                             "mellum2")),
    Rules((_words(r"\p{N}{1,3}"),), ("dbrx", "smaug-bpe", "chatglm-bpe"),
          ("llama-bpe", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2", "glm4", "glm5")),
    Rules((_words(r"\p{N}"),), ("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan", "solar-open", "megrez", "kormo",
                                "grok-2", "f2llmv2", "domyn-edge", "bailingmoe", "bailingmoe2", "llada-moe")),
    Rules((rf"{SUFFIX}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}",), ("qwen35",)),
    Rules((_cased_words("", r"\p{N}"),), (), ("tekken", "pixtral")),
    Rules((_cased_words(f"{SUFFIX}?", r"\p{N}{1,3}"),), ("gpt-4o", "llama4", "kanana2", "minimax-m2"), ("inkling2",)),
    Rules((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK_V3),
          ("deepseek-v3", "hunyuan-dense", "joyai-llm")),
    Rules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"{CJK}+", r"\p{N}"), ("deepseek-coder",)),
    Rules((*DEEPSEEK_LLM, r"\p{N}+"), ("deepseek-llm",), published=pre_tokenizer((*DEEPSEEK_LLM, r"\p{N}"))),
    Rules((r"[\p{P}\$\+<=>\^~\|`]+", GPT2, "[0-9][0-9][0-9]"), ("falcon",), published=FALCON),
    Rules((BLOOM,), ("bloom", "poro-chat", "gpt3-finnish")),
    Rules((BLOOM, r"\p{N}"), ("viking",)),
)  # fmt: skip


def _splitter(component: dict[str, Any]) -> Any:
    return bare_tokenizer(pre_tokenizer=component).pre_tokenizer


def trial_texts(component: object) -> list[str]:
    """Return test texts. Some include the rule's own words and characters, so that its literals are exercised too."""
    serialized = json.dumps(component, ensure_ascii=False)
    literals = sorted({*re.findall(r"[^\W\d]{2,}|[^\x00-\x7f]", serialized), *re.findall(r"<[^<>\\]+>", serialized)})
    runs = [unit * length + "x" for unit in " \n1a." for length in (5, 17, 70, 600)]
    return [*PROBES, EDGES, *runs, *random_texts(0, 1200), *random_texts(1, 400, literals)]


def identify(component: dict[str, Any]) -> Rules | None:
    """Return the TABLE entry that splits every test text exactly as the pre-tokenizer `component` does, or None."""
    splitter, texts = _splitter(component), trial_texts(component)
    expected = [[piece for piece, _ in splitter.pre_tokenize_str(text)] for text in texts]
    candidates = [(rules, pre_tokenizer(rules.patterns)) for rules in TABLE]
    for rules, candidate in candidates + [(rules, rules.published) for rules in TABLE if rules.published]:
        other = _splitter(candidate)
        actual = ([piece for piece, _ in other.pre_tokenize_str(text)] for text in texts)
        if all(left == right for left, right in zip(expected, actual, strict=True)):
            return rules
    return None


def normalizer_is_supported(vocabulary: Vocabulary) -> bool:
    """Return whether the vocabulary's normalizer does nothing, like llama.cpp's, or only NFC, which most text is in."""
    normalizer = bare_tokenizer(normalizer=vocabulary.rules.get("normalizer")).normalizer
    if normalizer is None:
        return True
    component = json.loads(normalizer.__getstate__())
    nfc = any(step["type"] == "NFC" for step in steps(component))
    expected = (lambda text: unicodedata.normalize("NFC", text)) if nfc else str
    return all(normalizer.normalize_str(text) == expected(text) for text in trial_texts(component))


def merges_reach_every_token(vocabulary: Vocabulary) -> bool:
    """Return whether the merges can build every whole word in the vocabulary, so that ignore_merges has no effect."""
    document = vocabulary.document()
    document["model"]["ignore_merges"] = False
    tokenizer, added = build_tokenizer(document), {token["id"] for token in vocabulary.added}
    for token, number in document["model"]["vocab"].items():
        if number not in added and len(tokenizer.model.tokenize(token)) > 1:
            pieces = tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.decode([number]))
            if [piece for piece, _ in pieces] == [token]:  # otherwise no text ever yields it as a whole word
                return False
    return True
