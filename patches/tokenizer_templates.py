"""llama.cpp gives a chat template only BOS and EOS, so a token such as `pad_token` renders as an empty string."""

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


def template_uses_tokens(checkpoint: Checkpoint) -> bool:
    vocabulary = checkpoint.vocabulary
    return bool(vocabulary and any(name in text for text in vocabulary.templates.values() for name in vocabulary.named))


def runtime_token_text(metadata: Metadata, name: str) -> str | None:
    tokens, token_id = metadata.get("tokenizer.ggml.tokens", ()), metadata.get(f"tokenizer.ggml.{name}_id")
    if name not in ("bos_token", "eos_token") or token_id is None or token_id >= len(tokens):
        return None
    return token.decode() if isinstance(token := tokens[token_id], bytes) else str(token)


def inline_tokens(metadata: Metadata) -> None:
    vocabulary = current().checkpoint.vocabulary
    assert vocabulary
    lost = {name: text for name, text in vocabulary.named.items() if runtime_token_text(metadata, name) != text}
    for key in [key for key in metadata if key == KEY or key.startswith(f"{KEY}.")]:
        metadata[key] = templates.spelled_out(metadata[key], templates.tokens_used(metadata[key], lost))


def fixed(upstream: Upstream) -> bool:
    sample = samples.byte_level(samples.llama())
    sample = sample.with_json("tokenizer_config.json", chat_template="{{ pad_token }}", pad_token="<unk>")
    return "<unk>" in sample.convert(upstream).metadata.get(KEY, "")


PATCH = Patch(
    status=Pending(),
    applies=template_uses_tokens,
    hooks=editing_metadata(inline_tokens),
    fixed=fixed,
    after=("chat_templates", "tokenizer_stops"),  # they finalize the templates, BOS and EOS
)
