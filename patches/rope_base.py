"""For GPT-NeoX, Gemma and others, upstream writes no RoPE base, so the runtime silently uses 10000."""

from typing import Any

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_metadata, samples

RUNTIME_DEFAULT = 10000
KEY = "{arch}.rope.freq_base"
FAMILIES = ("GPTNeoX", "Gemma", "Gemma2", "Phi", "StableLm", "Falcon", "MiniCPM3", "Orion", "Plamo")  # with the defect


def has_another_base(checkpoint: Checkpoint) -> bool:
    base = checkpoint.rope["rope_theta"]
    return not checkpoint.adapter and isinstance(base, (int, float)) and base != RUNTIME_DEFAULT


def write_base(metadata: Metadata) -> None:
    metadata.setdefault(KEY, float(current().checkpoint.rope["rope_theta"]))


def fixed(upstream: Upstream) -> bool:
    spellings: list[dict[str, Any]] = [
        {"rope_theta": 5e4},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4}},
    ]
    cases = [samples.family(f"{family}ForCausalLM", **spelling) for family in FAMILIES for spelling in spellings]
    cases.append(samples.family("GPTNeoXForCausalLM", rotary_emb_base=5e4))
    return all(sample.convert(upstream).metadata.get(KEY) == 5e4 for sample in cases)


PATCH = Patch(
    status=Pending(),
    applies=has_another_base,
    hooks=editing_metadata(write_base),
    fixed=fixed,
    after=["nemotron_h_epsilon"],  # the order of new keys affects the output bytes
)
