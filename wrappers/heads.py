"""Checks that a model's task head or its sentence-transformers modules are written to the GGUF."""

from typing import Any

from portkit.checkpoint import Checkpoint, kind, tensors
from portkit.checks import Findings
from portkit.errors import list_some


def check_task(checkpoint: Checkpoint, shapes: dict[str, Any], findings: Findings) -> None:
    if (dense := checkpoint.sentence.of("Dense")) and not any(name.startswith("dense_") for name in shapes):
        paths = list_some(each.path for each in dense)
        findings.refuse(
            f"modules.json has a Dense module ({paths}), and llama.cpp's {checkpoint.model_type} has no place "
            "for one of its shape, so the embeddings would be wrong. Override this only if you apply it yourself.",
            "modules",
        )
    if kind.kind_of(checkpoint) not in kind.SCORING:
        return
    if not any(name.startswith("cls.") for name in shapes):
        findings.refuse(kind.LOST_HEAD.format(checkpoint.architecture), "head")
    elif kind.scores_pairs(checkpoint) and kind.second_type(checkpoint) and _types_differ(checkpoint):
        findings.refuse(
            "This model tells the two texts of a pair apart by their token type, and llama.cpp gives every token "
            "type 0, so its scores would be wrong. Use a model with type_vocab_size 1, such as an XLM-RoBERTa. If it "
            "only ever scores single texts, override this.",
            "head",
        )


def _types_differ(checkpoint: Checkpoint) -> bool:
    tables = [info for name, info in checkpoint.tensors.items() if name.endswith("token_type_embeddings.weight")]
    return checkpoint.headers_only or any(not (rows := tensors.load(table))[0].equal(rows[1]) for table in tables)
