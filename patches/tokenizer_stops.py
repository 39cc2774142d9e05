"""Upstream keeps one stop token, and silently loses the others in config.json and generation_config.json."""

from portkit.patching import (
    Checkpoint,
    Metadata,
    Patch,
    Pending,
    Sample,
    Upstream,
    current,
    editing_metadata,
    quirks,
    samples,
)

SLOTS = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]


def has_stops(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.stops)


def fill_slots(metadata: Metadata) -> None:
    session, tokens = current(), metadata.get("tokenizer.ggml.tokens", ())
    assert session.checkpoint.vocabulary
    written = {metadata.get(slot) for slot in SLOTS}
    lost = [stop for stop in session.checkpoint.vocabulary.stops if stop not in written and stop < len(tokens)]
    if not lost or metadata.get("{arch}.attention.causal") is False:
        return
    texts = {stop: token.decode() if isinstance(token := tokens[stop], bytes) else token for stop in lost}
    hardcoded = quirks.hardcoded_stops(session.upstream.root)
    lost.sort(key=lambda stop: texts[stop] in hardcoded)
    for slot in SLOTS:
        if lost and slot not in metadata:
            metadata[slot] = lost.pop(0)
    if missed := [f"{texts[stop]} (id {stop})" for stop in lost if texts[stop] not in hardcoded]:
        session.findings.refuse(
            f"GGUF holds three stop tokens, and has no room for {', '.join(missed)}, so llama.cpp wouldn't stop there. "
            "Remove some from eos_token_id, or override this and pass them to the runtime as stop strings.",
            "tokenizer",
        )


def fixed(upstream: Upstream) -> bool:
    def keeps_all(sample: Sample) -> bool:
        metadata = sample.convert(upstream).metadata
        return {metadata.get(slot) for slot in SLOTS} == {2, 100, 101}  # 2 is the tokenizer's own

    bases = (samples.byte_level(samples.llama()), samples.pieces(samples.llama()))
    files = ("config.json", "generation_config.json")
    return all(keeps_all(base.with_json(file, eos_token_id=[100, 101])) for base in bases for file in files)


PATCH = Patch(
    status=Pending(),
    applies=has_stops,
    hooks=editing_metadata(fill_slots),
    fixed=fixed,
    after=["tokenizer_added_tokens", "tokenizer_space_prefix"],  # one fixes token texts, and the other adds a key
)
