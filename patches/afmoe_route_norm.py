"""transformers always normalises AFMoE's routing weights, but upstream enables that only with `route_norm` set."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, editing_hparams, samples


def lacks_route_norm(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type == "afmoe" and "route_norm" not in checkpoint.settings and not checkpoint.adapter


def normalise(hparams: dict[str, Any]) -> None:
    hparams.setdefault("route_norm", True)


def fixed(upstream: Upstream) -> bool:
    sample = samples.llama().with_config(architectures=["AfmoeForCausalLM"], model_type="afmoe")
    return sample.convert(upstream).metadata.get("{arch}.expert_weights_norm") is True


PATCH = Patch(status=Pending(), applies=lacks_route_norm, hooks=editing_hparams("AfmoeModel", normalise), fixed=fixed)
