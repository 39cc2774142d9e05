"""Refuses a vocabulary that llama.cpp's SentencePiece tokenizer would split differently, or abort on."""

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.tokenizer import sentencepiece
from portkit.checks import Findings
from portkit.errors import list_some
from portkit.patching import Metadata

# Those that UTF-8 can hold. A space reaches the tokenizer as ▁.
BYTES = [byte for byte in range(1, 0xF5) if byte not in (0x20, 0xC0, 0xC1)]


def check_pieces(metadata: Metadata, checkpoint: Checkpoint, findings: Findings) -> None:
    if metadata.get("tokenizer.ggml.model") != "llama" or not (vocabulary := checkpoint.vocabulary):
        return
    tokens = {each if isinstance(each, bytes) else each.encode() for each in metadata["tokenizer.ggml.tokens"]}
    model = checkpoint.files.get("tokenizer.model")
    if vocabulary.algorithm == "Unigram" or (
        not vocabulary.text and model and sentencepiece.is_unigram(model.read_bytes())
    ):
        findings.refuse(sentencepiece.UNIGRAM, "tokenizer")
    elif any(b"<0x%02X>" % byte not in tokens and bytes([byte]) not in tokens for byte in BYTES):
        findings.refuse(
            "This vocabulary has no byte fallback, and llama.cpp aborts on any character that it lacks, such as a "
            "newline. Train the tokenizer with byte_fallback, or add the 256 byte pieces and their embeddings.",
            "tokenizer",
        )
    elif vocabulary.kind == "sentencepiece" and (wrong := sentencepiece.pieces_merged_wrongly(vocabulary)):
        findings.refuse(
            f"No merges in tokenizer.json lead to {list_some(wrong)}, but llama.cpp joins any two pieces that spell "
            "another, so texts would get other tokens. Add the merges if the model was trained with those pieces.",
            "tokenizer",
        )
