"""Upstream drops `layer_types` for Gemma 2 and 3, gpt-oss and others, so the default sliding layers are used."""

from portkit.patching import (
    Checkpoint,
    Metadata,
    Patch,
    Pending,
    Sample,
    Upstream,
    current,
    editing_settings,
    quirks,
    samples,
)

WINDOW, KEY = "{arch}.attention.sliding_window", "{arch}.attention.sliding_window_pattern"


def has_layer_pattern(checkpoint: Checkpoint) -> bool:
    stated = any(key == "layer_types" or "pattern" in key or "every_n" in key for key in checkpoint.settings)
    return stated and not checkpoint.adapter


def write_pattern(metadata: Metadata) -> None:
    from portkit.patching import reference

    name, layers = metadata.architecture, metadata.layers
    window = quirks.runtime_window(name, layers, metadata.get(WINDOW))
    if not window or (name in quirks.SLIDES_ONLY_BY_MASK and window >= metadata["{arch}.context_length"]):
        return
    used = quirks.sliding_layers(name, layers, metadata.get(KEY))
    wanted = reference.windowed_layers(current().checkpoint)
    if not used or not wanted or len(wanted) != layers or used[:layers] == wanted:
        return
    if any(wanted):
        metadata.replace(KEY, wanted + used[layers:])
    elif name in quirks.SLIDES_ONLY_BY_MASK:  # the runtime requires a sliding layer
        metadata[WINDOW] = metadata["{arch}.context_length"]
    elif name in quirks.OPTIONAL_WINDOW:
        metadata[WINDOW] = 0
    else:
        current().findings.refuse(
            f"This model's layer_types has no sliding layer, but llama.cpp's {name} insists on one. The checkpoint is "
            "sound; llama.cpp can't run it.",
            "settings",
        )


def fixed(upstream: Upstream) -> bool:
    def follows(architecture: str, model_type: str) -> bool:
        kinds = ["full_attention", "sliding_attention"]
        config = samples.SIZES | {"num_hidden_layers": 2, "layer_types": kinds, "sliding_window": 16}
        sample = Sample({}).with_config(architectures=[architecture], model_type=model_type, **config)
        written = sample.convert(upstream)
        return written.metadata.get(KEY) == [False, True]

    families = {"Gemma2ForCausalLM": "gemma2", "Gemma3ForCausalLM": "gemma3_text", "GptOssForCausalLM": "gpt_oss"}
    return all(follows(*family) for family in families.items())


PATCH = Patch(
    status=Pending(),
    applies=has_layer_pattern,
    hooks=editing_settings(write_pattern),
    fixed=fixed,
    after=["window_context"],  # which sets the context length; also, the order of new keys affects the output bytes
)
