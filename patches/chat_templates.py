"""Upstream loses chat templates in some file layouts, and writes multiple templates in a nondeterministic order."""

import re

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_metadata, samples

KEY = "tokenizer.chat_template"


def has_affected_templates(checkpoint: Checkpoint) -> bool:
    templates = checkpoint.vocabulary.templates if checkpoint.vocabulary else {}
    return bool(set(templates) - {"default"} or (templates and "tokenizer_config.json" not in checkpoint.files))


def write_templates(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in vocabulary.templates.items()}
    if f"{KEY}.rerank" in metadata:  # upstream's own, for a reranker
        named.setdefault("rerank", metadata[f"{KEY}.rerank"])
    default = named.pop("default", metadata.get(KEY))
    for key in [key for key in metadata if key.startswith(KEY)]:
        del metadata[key]
    for name in sorted(named):
        metadata[f"{KEY}.{name}"] = named[name]
    if named:
        metadata[f"{KEY}s"] = sorted(named)
    if default:
        metadata[KEY] = default


def fixed(upstream: Upstream) -> bool:
    names = ["code", "plan", "rag", "think", "tool_use"]
    expected = [*((f"{KEY}.{name}", name) for name in names), (f"{KEY}s", names), (KEY, "default")]
    base = samples.byte_level(samples.llama())
    files = base.with_files({f"additional_chat_templates/{name}.jinja": name for name in names})
    listed = [{"name": name, "template": name} for name in ("default", *names)]
    layouts = (
        files.with_json("tokenizer_config.json", chat_template="default"),
        files.with_files({"chat_template.jinja": "default"}),
        files.with_files({"chat_template.jinja": "default", "tokenizer_config.json": None}),
        base.with_json("tokenizer_config.json", chat_template=listed),
    )
    written = (layout.convert(upstream).metadata.items() for layout in layouts)
    return all([item for item in items if item[0].startswith(KEY)] == expected for items in written)


PATCH = Patch(status=Pending(), applies=has_affected_templates, hooks=editing_metadata(write_templates), fixed=fixed)
