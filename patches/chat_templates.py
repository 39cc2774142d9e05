"""Upstream loses chat templates in some layouts, and writes several in an order that changes from run to run."""

import re

from portkit.patching import Checkpoint, Metadata, Patch, Pending, current, editing_metadata

KEY = "tokenizer.chat_template"


def is_at_risk(checkpoint: Checkpoint) -> bool:
    templates = checkpoint.vocabulary.templates if checkpoint.vocabulary else {}
    return bool(set(templates) - {"default"} or (templates and "tokenizer_config.json" not in checkpoint.files))


def write_all(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in vocabulary.templates.items()}
    default = named.pop("default", metadata.get(KEY))
    for key in [key for key in metadata if key.startswith(KEY)]:
        del metadata[key]
    for name in sorted(named):
        metadata[f"{KEY}.{name}"] = named[name]
    if named:
        metadata[f"{KEY}s"] = sorted(named)
    if default:
        metadata[KEY] = default


PATCH = Patch(status=Pending(), applies=is_at_risk, hooks=editing_metadata(write_all))
