"""Ends a text that users may edit with a hash of itself, so that a later run can tell whether they have."""

import hashlib
import json

SIGNATURE = "Written by portkit, which leaves this file alone once it is edited: "


def signed(text: str, comment: str = "<!-- {} -->") -> str:
    return f"{text}\n{comment.format(SIGNATURE + hashlib.sha256(text.encode()).hexdigest()[:16])}\n"


def is_signed(data: bytes) -> bool:
    return SIGNATURE in data.decode(json.detect_encoding(data), "replace")


def is_edited(data: bytes) -> bool:
    """Return whether this is a card or a Modelfile that portkit wrote and someone then changed."""
    return is_signed(data) and not is_ours(data)


def is_ours(data: bytes) -> bool:
    """Return whether this is a card or a Modelfile that is unchanged since portkit wrote it."""
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n").rstrip("\n")
    body, _, last = text.rpartition("\n")
    return SIGNATURE + hashlib.sha256(body.encode()).hexdigest()[:16] in last
