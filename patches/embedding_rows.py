"""The runtime needs one token per embedding row, but upstream fails an assertion or writes a different count."""

from typing import Any

from portkit.patching import (
    Checkpoint,
    Metadata,
    Original,
    Patch,
    Pending,
    Sample,
    Upstream,
    current,
    hooked,
    samples,
    stand_aside,
    weight,
)

TOKENS = "tokenizer.ggml.tokens"
FILLERS = {"tokenizer.ggml.token_type": 5, "tokenizer.ggml.scores": -10000.0}  # 5: unused


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.size and checkpoint.embeddings)


def pad_or_trim(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    vocabulary, metadata = current().checkpoint.vocabulary, Metadata(model.gguf_writer)
    assert vocabulary
    table = metadata.shape("token_embd.weight")
    if table is None or (rows := table[0]) != model.hparams.get("vocab_size"):
        stand_aside()
        original(*args, **kwargs)
        return

    def set_vocab_with_all_tokens(set_vocab: Original, _: Any) -> None:
        model.hparams["vocab_size"] = max(rows, vocabulary.size)
        set_vocab()

    with hooked(type(model), "set_vocab", set_vocab_with_all_tokens):
        original(*args, **kwargs)
    if tokens := metadata.get(TOKENS):
        text = str.encode if isinstance(tokens[0], bytes) else str
        metadata[TOKENS] = [*tokens[:rows], *(text(f"[PAD{i}]") for i in range(len(tokens), rows))]
        for key in FILLERS.keys() & metadata.keys():
            metadata[key] = [*metadata[key][:rows], *[FILLERS[key]] * (rows - len(tokens))]
        for key in [key for key in metadata if key.endswith("_token_id") and key.startswith("tokenizer.")]:
            if metadata[key] >= rows:
                del metadata[key]
    if not metadata.changed:
        stand_aside()


def fixed(upstream: Upstream) -> bool:
    def fits(sample: Sample, rows: int) -> bool:
        table = next(name for name in sample.tensors if "embed" in name)
        resized = sample.with_config(vocab_size=rows).with_tensors({table: weight(rows, samples.WIDTH)})
        written = samples.with_added(resized, {"<pad>": True}).with_json("tokenizer_config.json", pad_token="<pad>")
        metadata = written.convert(upstream).metadata
        return len(metadata.get(TOKENS, ())) == rows > metadata.get("tokenizer.ggml.padding_token_id", 0)

    pieces = samples.pieces(samples.llama())
    kinds = (
        samples.byte_level(samples.llama()),
        samples.byte_level(samples.nemotron_h()),
        pieces,
        pieces.with_files({"tokenizer.model": None}),
    )
    return all(fits(sample, samples.TOKENS + spare) for sample in kinds for spare in (0, 3))


PATCH = Patch(status=Pending(), applies=has_vocabulary, hooks={"TextModel.prepare_metadata": pad_or_trim}, fixed=fixed)
