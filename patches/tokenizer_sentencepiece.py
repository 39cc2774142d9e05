"""Without a matching tokenizer.model, upstream gives every SentencePiece token the same score, or crashes.

The staged folder gets one, rebuilt from tokenizer.json, so that every family's converter takes its usual path.
"""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, current, sentencepiece, stand_aside


def is_sentencepiece(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.vocabulary and checkpoint.vocabulary.kind == "sentencepiece")


def supply_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    session = current()
    vocabulary, path = session.checkpoint.vocabulary, session.folder / "tokenizer.model"
    assert vocabulary
    if path.exists() and sentencepiece.agrees(vocabulary, path.read_bytes()):
        stand_aside()
    else:
        if path.exists():
            session.findings.warn("tokenizer.model doesn't match tokenizer.json, and is left out.")
        path.unlink(missing_ok=True)  # it is a link to the user's file
        path.write_bytes(sentencepiece.rebuild(vocabulary))
    original(*args, **kwargs)


PATCH = Patch(status=Pending(), applies=is_sentencepiece, hooks={"TextModel.__init__": supply_model})
