"""Without a matching tokenizer.model, upstream gives every SentencePiece token the same score, or crashes.

This patch rebuilds it from tokenizer.json in the staged folder, so that every family's converter takes its usual path.
"""

from typing import Any

from portkit.patching import (
    Checkpoint,
    Original,
    Patch,
    Pending,
    Upstream,
    current,
    samples,
    sentencepiece,
    stand_aside,
)


def is_sentencepiece(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.kind == "sentencepiece")


def supply_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    session = current()
    vocabulary, path = session.checkpoint.vocabulary, session.folder / "tokenizer.model"
    assert vocabulary
    if lacking := sentencepiece.lacking_steps(vocabulary):
        session.findings.refuse(
            f"tokenizer.json has the step {', '.join(lacking)}, which llama.cpp's SentencePiece lacks, so texts "
            "would get other tokens. Override this only if you apply that step to your texts yourself.",
            "tokenizer",
        )
    if path.exists() and sentencepiece.agrees(vocabulary, path.read_bytes()):
        stand_aside()
    else:
        if path.exists():
            session.findings.warn("tokenizer.model doesn't match tokenizer.json, and is left out.")
        path.unlink(missing_ok=True)  # it is a link to the user's file
        path.write_bytes(sentencepiece.rebuild(vocabulary))
    original(*args, **kwargs)


def fixed(upstream: Upstream) -> bool:
    def ranks(family: str, stale: bool) -> bool:
        sample = samples.pieces(samples.family(f"{family}ForCausalLM"))
        other = sample.files["tokenizer.model"].replace(b"ab", b"ba") if stale else None
        metadata = sample.with_files({"tokenizer.model": other}).convert(upstream).metadata
        tokens, scores = (metadata.get(f"tokenizer.ggml.{key}", [])[-2:] for key in ("tokens", "scores"))
        return bool(tokens == ["▁ab", "ab"] and scores and scores[0] < scores[1])

    return all(ranks(family, stale) for family in ("Llama", "Gemma", "Gemma2", "Gemma3") for stale in (False, True))


PATCH = Patch(status=Pending(), applies=is_sentencepiece, hooks={"TextModel.__init__": supply_model}, fixed=fixed)
