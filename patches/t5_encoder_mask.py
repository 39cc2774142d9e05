"""Upstream doesn't mark an encoder-only T5 as bidirectional, so the runtime may apply a causal mask."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples

KEY = "{arch}.attention.causal"


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture == "T5EncoderModel" and not checkpoint.adapter


def disable_causal_mask(metadata: Metadata) -> None:
    metadata[KEY] = False


def fixed(upstream: Upstream) -> bool:
    return samples.t5().with_config(architectures=["T5EncoderModel"]).convert(upstream).metadata.get(KEY) is False


PATCH = Patch(status=Pending(), applies=is_encoder, hooks=editing_settings(disable_causal_mask), fixed=fixed)
