"""Upstream assumes that every BERT uses WordPiece, and needs a SentencePiece file for T5 and XLM-RoBERTa.

This patch rebuilds that file from tokenizer.json in the staged folder, and upstream reads it as it does T5's.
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


def is_unigram(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.algorithm == "Unigram" and not checkpoint.adapter)


def supply_model(model: Any) -> None:
    session = current()
    vocabulary = session.checkpoint.vocabulary
    assert vocabulary
    if steps := sentencepiece.unapplied(vocabulary):
        session.findings.refuse(
            f"tokenizer.json has the step {steps[0]}, which llama.cpp's Unigram tokenizer lacks, so many texts would "
            "split differently. Override this only if you apply that step to your texts yourself.",
            "tokenizer",
        )
    (path := session.folder / "tokenizer.model").unlink(missing_ok=True)  # it is a link to the user's file
    path.write_bytes(sentencepiece.rebuild_unigram(vocabulary, model.hparams["vocab_size"]))


def for_t5(original: Original, model: Any) -> None:
    if any((current().folder / name).exists() for name in ("tokenizer.model", "spiece.model")):
        stand_aside()
    else:
        supply_model(model)
    original()


def for_bert(original: Original, model: Any) -> None:
    supply_model(model)
    current().upstream["T5Model"].set_vocab(model)
    model.gguf_writer.add_token_type_count(model.hparams.get("type_vocab_size", 1))


def for_xlm_roberta(original: Original, model: Any) -> None:
    if (current().folder / "sentencepiece.bpe.model").exists():
        stand_aside()
        original()
    else:
        for_bert(original, model)


def fixed(upstream: Upstream) -> bool:
    cases = map(samples.unigram, (samples.t5(), samples.family("BertModel"), samples.family("XLMRobertaModel")))
    return all(sample.convert(upstream).metadata.get("tokenizer.ggml.model") == "t5" for sample in cases)


PATCH = Patch(
    status=Pending(),
    applies=is_unigram,
    hooks={
        **dict.fromkeys(("T5Model.set_vocab", "T5EncoderModel.set_vocab"), for_t5),
        "BertModel.set_vocab": for_bert,
        "BertModel._xlmroberta_set_vocab": for_xlm_roberta,
    },
    fixed=fixed,
)
