"""Upstream may lose a WordPiece tokenizer's special token ids and case folding, and mangles its added tokens."""

from portkit.patching import (
    Checkpoint,
    Metadata,
    Patch,
    Pending,
    Upstream,
    current,
    editing_metadata,
    samples,
    wordpiece,
)

LOWERS, STRIPS = "tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"
TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
ASSUMED = {"unknown": 100, "bos": 101, "seperator": 102}  # by the runtime; the spelling is GGUF's
NORMAL, CONTROL, USER_DEFINED = 1, 3, 4


def is_wordpiece(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.algorithm == "WordPiece")


def copy_from_tokenizer(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    if metadata.get("tokenizer.ggml.model") != "bert":
        return
    lowers, strips = vocabulary.folding()
    if metadata.get(LOWERS, True) != lowers:
        metadata[LOWERS] = lowers
    if metadata.get(STRIPS, lowers) != strips:
        metadata[STRIPS] = strips
    (before, after), unknown = vocabulary.wrapping(), vocabulary.rules["model"]["unk_token"]
    wanted = {
        "bos": before,
        "seperator": after,
        "unknown": vocabulary.tokenizer.encode(unknown, add_special_tokens=False).ids,
    }
    for role, ids in wanted.items():
        if len(ids) == 1 and metadata.get(key := f"tokenizer.ggml.{role}_token_id", ASSUMED[role]) != ids[0]:
            metadata[key] = ids[0]
    tokens, types = list(metadata[TOKENS]), list(metadata[TYPES])
    for token in (token for token in vocabulary.added if token["id"] < len(tokens)):
        if wordpiece.is_word(token):
            tokens[token["id"]], types[token["id"]] = (
                f"▁{token['content'].lower() if lowers else token['content']}",
                NORMAL,
            )
        elif types[token["id"]] != CONTROL:
            tokens[token["id"]], types[token["id"]] = token["content"], CONTROL if token["special"] else USER_DEFINED
    if len(set(tokens)) == len(tokens):  # the runtime aborts on a duplicate
        metadata[TOKENS], metadata[TYPES] = tokens, [int(kind) for kind in types]


def fixed(upstream: Upstream) -> bool:
    return samples.wordpiece(samples.family("BertModel")).convert(upstream).metadata.get(LOWERS) is False


PATCH = Patch(
    status=Pending(),
    applies=is_wordpiece,
    hooks=editing_metadata(copy_from_tokenizer),
    fixed=fixed,
    after=["embedding_rows"],
)
