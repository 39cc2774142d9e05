"""Upstream capitalises some architecture names differently from transformers, such as `MptForCausalLM`."""

from typing import Any

from portkit.patching import Original, Patch, Pending, Upstream, always, current, samples, stand_aside


def match_case(original: Original, *args: Any, **kwargs: Any) -> Any:
    hparams = original(*args, **kwargs)
    known = [name for names in current().upstream["ModelBase"]._model_classes.values() for name in names]
    stated = (hparams.get("architectures") or [""])[0]
    matches = {name for name in known if name.lower() == stated.lower()}
    if stated in matches or len(matches) != 1:
        stand_aside()
        return hparams
    return hparams | {"architectures": list(matches)}


def fixed(upstream: Upstream) -> bool:
    attention = {"clip_qkv": None, "alibi": True, "alibi_bias_max": 8}
    sample = samples.family("MptForCausalLM", attn_config=attention)
    return sample.convert(upstream).metadata.get("general.architecture") == "mpt"


PATCH = Patch(status=Pending(), applies=always, hooks={"ModelBase.load_hparams": match_case}, fixed=fixed)
