"""Depending on where added tokens are stored, upstream makes them padding, mangles them or loses `special`."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Sample, Upstream, current, editing_metadata, samples

TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
UNKNOWN, CONTROL, USER_DEFINED, BYTE = 2, 3, 4, 6


def has_added_tokens(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.added)


def restore_added_tokens(metadata: Metadata) -> None:
    vocabulary, model = current().checkpoint.vocabulary, metadata.get("tokenizer.ggml.model")
    assert vocabulary
    if model not in ("llama", "gpt2", "t5") or TYPES not in metadata:
        return
    tokens, types = list(metadata[TOKENS]), list(metadata[TYPES])
    encode = str.encode if isinstance(tokens[0], bytes) else str
    for token in (token for token in vocabulary.added if token["id"] < len(tokens)):
        token_id, text = token["id"], token["content"]
        # In a SentencePiece vocabulary, a run of spaces is saved with ▁ but must match the spaces in a text.
        spaced = vocabulary.kind != "byte-level" and not token["special"]
        wanted = encode(text.replace("▁", " ") if spaced else text)
        # Some converters make a special token visible on purpose; SentencePiece's path does it by accident.
        kept_types = (
            (UNKNOWN, CONTROL, BYTE) if token["special"] and model != "gpt2" else (UNKNOWN, CONTROL, BYTE, USER_DEFINED)
        )
        if types[token_id] not in kept_types or tokens[token_id] not in (wanted, encode(text)):
            types[token_id] = CONTROL if token["special"] else USER_DEFINED
        if types[token_id] == USER_DEFINED or tokens[token_id] != encode(text):
            tokens[token_id] = wanted
    if len(set(tokens)) == len(tokens):  # the runtime aborts on a duplicate
        metadata[TOKENS] = tokens
    if types != list(metadata[TYPES]):
        metadata[TYPES] = [int(kind) for kind in types]


def fixed(upstream: Upstream) -> bool:
    def keeps(sample: Sample, plain: str) -> bool:
        metadata = sample.convert(upstream).metadata
        written = [metadata.get(key, [])[samples.TOKENS :] for key in (TOKENS, TYPES)]
        return written == [["<é>", plain], [CONTROL, USER_DEFINED]]

    base, added = samples.llama(vocab_size=samples.TOKENS + 2), {"<é>": True, "<é▁b>": False}
    numbers = {text: token_id for token_id, text in enumerate(added, samples.TOKENS)}
    apart = samples.pieces(base).with_files({"added_tokens.json": numbers})
    return (
        keeps(samples.with_added(samples.pieces(base), added), "<é b>")
        and keeps(apart.with_json("tokenizer_config.json", additional_special_tokens=["<é>"]), "<é b>")
        and keeps(samples.with_added(samples.byte_level(base), added), "<é▁b>")
    )


PATCH = Patch(
    status=Pending(),
    applies=has_added_tokens,
    hooks=editing_metadata(restore_added_tokens),
    fixed=fixed,
    after=["embedding_rows"],  # which settles how many tokens there are
)
