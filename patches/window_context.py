"""For Mistral, Phi-3, Qwen and others, the runtime ignores the sliding window, so it is wrong on longer texts."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, quirks, samples

CONTEXT = "{arch}.context_length"
MIN_CONTEXT = 1024


def is_whole_model(checkpoint: Checkpoint) -> bool:
    """Match everything but adapters, since a window can be a transformers default that config.json omits."""
    return not checkpoint.adapter


def cap_context(metadata: Metadata) -> None:
    from portkit.patching import reference

    checkpoint, findings, name = current().checkpoint, current().findings, metadata.architecture
    if not (window := reference.attention_window(checkpoint)) or CONTEXT not in metadata:
        return
    used = quirks.runtime_window(name, metadata.layers, metadata.get("{arch}.attention.sliding_window"))
    key = "sliding_window" if reference.setting(checkpoint, "sliding_window") == window else "attention_chunk_size"
    behaviour = f"always uses {used:,}" if used else "ignores it"
    fault = f"This model's {key} is {window:,}, but llama.cpp's {name} {behaviour}"
    if not used and name in quirks.WINDOW_AT_DEPTH and not all(reference.windowed_layers(checkpoint) or ()):
        findings.refuse(
            f"{fault} unless there are {quirks.WINDOW_AT_DEPTH[name]} layers, and would apply RoPE "
            "in the full-attention layers, which have none. The checkpoint is sound; llama.cpp can't run it.",
            "settings",
        )
    elif (safe := quirks.safe_context(window, used)) and safe < metadata[CONTEXT]:
        if safe < MIN_CONTEXT:
            findings.refuse(
                f"{fault}, so it would be right only for the first {safe:,} tokens. The checkpoint is sound; "
                "llama.cpp can't run it.",
                "settings",
            )
        if safe >= MIN_CONTEXT or "settings" in findings.skip:
            findings.warn(
                f"{fault}. The file's context length is {safe:,} instead of {metadata[CONTEXT]:,}: up to there the "
                "results are the same. Don't run it with a longer one."
            )
        metadata[CONTEXT] = safe


def fixed(upstream: Upstream) -> bool:
    sample = samples.llama(max_position_embeddings=4096, sliding_window=2048)
    written = sample.with_config(architectures=["MistralForCausalLM"], model_type="mistral").convert(upstream).metadata
    return 2048 in (written.get(CONTEXT), written.get("{arch}.attention.sliding_window"))


PATCH = Patch(
    status=Pending(),
    applies=is_whole_model,
    hooks=editing_settings(cap_context),
    fixed=fixed,
    after=["rope_magnitude"],  # which needs the whole context length
)
