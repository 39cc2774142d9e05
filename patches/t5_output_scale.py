"""The original T5s divide the decoder's output by sqrt(d_model). The runtime doesn't, so logits are too large."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside, weight

NORM = "decoder.final_layer_norm.weight"


def scales_its_output(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    scales = settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings") is not False)
    return checkpoint.model_type in ("t5", "umt5") and bool(scales) and not checkpoint.adapter


def scale_last_norm(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    if name != NORM:
        stand_aside()
    return original(data * model.hparams["d_model"] ** -0.5 if name == NORM else data, name, bid)


def fixed(upstream: Upstream) -> bool:
    written = samples.t5().with_tensors({NORM: (norm := weight(samples.WIDTH))}).convert(upstream).tensors
    return "dec.output_norm.weight" in written and bool(abs(written["dec.output_norm.weight"][0]) < abs(norm[0]) / 2)


PATCH = Patch(
    status=Pending(), applies=scales_its_output, hooks={"T5Model.modify_tensors": scale_last_norm}, fixed=fixed
)
