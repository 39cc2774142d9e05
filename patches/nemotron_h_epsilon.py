"""Nemotron-H's norms use `layer_norm_epsilon`, but upstream writes the value of an unused key, or 1e-5."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, current, editing_metadata, samples

KEY = "{arch}.attention.layer_norm_rms_epsilon"


def states_epsilon(checkpoint: Checkpoint) -> bool:
    return (
        checkpoint.model_type == "nemotron_h" and "layer_norm_epsilon" in checkpoint.settings and not checkpoint.adapter
    )


def write_epsilon(metadata: Metadata) -> None:
    metadata[KEY] = float(current().checkpoint.settings["layer_norm_epsilon"])


def fixed(upstream: Upstream) -> bool:
    leftovers: list[dict[str, float]] = [{}, {"rms_norm_eps": 0.5}, {"norm_eps": 0.5}]
    cases = (samples.nemotron_h(layer_norm_epsilon=0.25, **leftover) for leftover in leftovers)
    return all(sample.convert(upstream).metadata.get(KEY) == 0.25 for sample in cases)


PATCH = Patch(
    status=Pending(),
    applies=states_epsilon,
    hooks=editing_metadata(write_epsilon),
    fixed=fixed,
    after=["chat_templates"],  # the order of new keys affects the output bytes
)
