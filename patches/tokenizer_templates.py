"""llama.cpp hands a chat template only the file's BOS and EOS, so a token such as `pad_token` renders as nothing."""

from portkit.patching import (
    Checkpoint,
    Metadata,
    Patch,
    Pending,
    Upstream,
    current,
    editing_metadata,
    samples,
    templates,
)

KEY = "tokenizer.chat_template"


def names_tokens(checkpoint: Checkpoint) -> bool:
    vocabulary = checkpoint.vocabulary
    return bool(vocabulary and any(name in text for text in vocabulary.templates.values() for name in vocabulary.named))


def handed_over(metadata: Metadata, name: str) -> str | None:
    tokens, number = metadata.get("tokenizer.ggml.tokens", ()), metadata.get(f"tokenizer.ggml.{name}_id")
    if name not in ("bos_token", "eos_token") or number is None or number >= len(tokens):
        return None
    return token.decode() if isinstance(token := tokens[number], bytes) else str(token)


def spell_out(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    lost = {name: text for name, text in vocabulary.named.items() if handed_over(metadata, name) != text}
    for key in [key for key in metadata if key == KEY or key.startswith(f"{KEY}.")]:
        metadata[key] = templates.spelled_out(metadata[key], templates.tokens_used(metadata[key], lost))


def fixed(upstream: Upstream) -> bool:
    sample = samples.byte_level(samples.llama())
    sample = sample.with_json("tokenizer_config.json", chat_template="{{ pad_token }}", pad_token="<unk>")
    return "<unk>" in sample.convert(upstream).metadata.get(KEY, "")


PATCH = Patch(
    status=Pending(),
    applies=names_tokens,
    hooks=editing_metadata(spell_out),
    fixed=fixed,
    after=("chat_templates", "tokenizer_stops"),  # they settle the templates, BOS and EOS
)
