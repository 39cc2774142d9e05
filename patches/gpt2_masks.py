"""GPT-2 checkpoints store their causal masks, and upstream tries to map them as weights."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream

MASKS = (".attn.bias", ".attn.masked_bias")


def has_masks(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type == "gpt2" and any(name.endswith(MASKS) for name in checkpoint.tensors)


def drop_masks(original: Original, model: Any, tensor: Any, name: str, bid: int | None) -> Any:
    return () if name.endswith(MASKS) else original(tensor, name, bid)


def fixed(upstream: Upstream) -> bool:
    model = upstream.trial("GPT2Model", architectures=["GPT2LMHeadModel"], model_type="gpt2", n_layer=1)
    if hasattr(model, "filter_tensors") and model.filter_tensors(("h.0.attn.bias", None)) is None:
        return True
    try:
        return not list(model.modify_tensors(None, "h.0.attn.bias", 0))
    except ValueError:
        return False


PATCH = Patch(status=Pending(), applies=has_masks, hooks={"GPT2Model.modify_tensors": drop_masks}, fixed=fixed)
