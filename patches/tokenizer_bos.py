"""Upstream guesses whether to add BOS from the vocabulary's size or the pre-tokenizer's name."""

import json
import re

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Sample, Upstream, current, editing_metadata, samples

ADDS_BOS, ADDS_EOS, BOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token", "tokenizer.ggml.bos_token_id"


def has_merges(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.kind != "other")


def write_bos_settings(metadata: Metadata) -> None:
    session = current()
    assert session.checkpoint.vocabulary
    if "tokenizer.ggml.tokens" not in metadata:
        return
    before, after = session.checkpoint.vocabulary.wrapping()
    metadata[ADDS_BOS] = bool(before)
    if before:
        metadata[BOS] = before[0]
    if not after and metadata.get(ADDS_EOS):
        metadata[ADDS_EOS] = False
    config = json.loads(session.checkpoint.texts.get("tokenizer_config.json", "{}"))
    source = session.checkpoint.original or session.checkpoint
    may_embed = session.checkpoint.sentence.pooling or re.search("(?<!Head)Model$", source.architecture)
    for end, added in (("BOS", before), ("EOS", after or not may_embed)):
        if not added and config.get(key := f"add_{end.lower()}_token"):
            session.findings.warn(
                f"tokenizer_config.json has {key}, but tokenizer.json adds no {end}, and the GGUF follows that. "
                f"If the model needs {end}, put it into tokenizer.json's post_processor."
            )
    if len(before) > 1:
        session.findings.refuse(
            f"The tokenizer starts every text with the ids {before}, and GGUF can add only the first. "
            "Override this if your prompts or the chat template supply the others.",
            "tokenizer",
        )


def fixed(upstream: Upstream) -> bool:
    def follows(sample: Sample) -> bool:
        bare = sample.with_json("tokenizer_config.json", add_bos_token=True, add_eos_token=True)
        for metadata in (each.convert(upstream).metadata for each in (sample, bare)):
            if metadata.get(ADDS_BOS) is not False or metadata.get(ADDS_EOS):  # without the key, the runtime guesses
                return False
        metadata = sample.with_json("tokenizer.json", post_processor=template).convert(upstream).metadata
        return (metadata.get(ADDS_BOS), metadata.get(BOS)) == (True, 0)

    single = [{"SpecialToken": {"id": "<unk>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokens = {"<unk>": {"id": "<unk>", "ids": [0], "tokens": ["<unk>"]}}
    template = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}
    return follows(samples.byte_level(samples.llama())) and follows(samples.pieces(samples.llama()))


PATCH = Patch(
    status=Pending(),
    applies=has_merges,
    hooks=editing_metadata(write_bos_settings),
    fixed=fixed,
    after=["embedding_rows", "rope_base"],  # one removes token ids, and the other adds a key
)
