"""Upstream doesn't say that T5's encoder alone looks both ways, so the runtime may mask what follows a token."""

from portkit.patching import Checkpoint, Metadata, Patch, Pending, Upstream, editing_settings, samples

KEY = "{arch}.attention.causal"


def is_encoder(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture == "T5EncoderModel" and not checkpoint.adapter


def look_both_ways(metadata: Metadata) -> None:
    metadata[KEY] = False


def fixed(upstream: Upstream) -> bool:
    return samples.t5().with_config(architectures=["T5EncoderModel"]).convert(upstream).metadata.get(KEY) is False


PATCH = Patch(status=Pending(), applies=is_encoder, hooks=editing_settings(look_both_ways), fixed=fixed)
