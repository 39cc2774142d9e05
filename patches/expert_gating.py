"""DeepSeek V3 and related models always use sigmoid routing, but upstream writes that only if the config has it."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_settings, quirks, samples

KEY, SIGMOID = "{arch}.expert_gating_func", 2


def has_experts(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any("experts" in key for key in checkpoint.settings)


def write_gating(metadata: Metadata) -> None:
    from portkit.patching import reference

    tokens = metadata.get("{arch}.vocab_size", 0)
    if KEY not in metadata and quirks.needs_gating(metadata.architecture, metadata.layers, tokens):
        source = reference.router_source(current().checkpoint)
        if "sigmoid(" in source and "softmax(" not in source:
            metadata[KEY] = SIGMOID


def fixed(upstream: Upstream) -> bool:
    return samples.deepseek().convert(upstream).metadata.get(KEY) == SIGMOID


PATCH = Patch(status=Pending(), applies=has_experts, hooks=editing_settings(write_gating), fixed=fixed)
