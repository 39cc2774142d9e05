"""Older llama.cpp commits strip the `language_model.` prefix too late, so NVFP4 weights fail to map."""

from typing import Any

from portkit.patching import OTHER_TOWERS, Backport, Checkpoint, Original, Patch, Upstream, has_nvfp4

PREFIX = "language_model."


def has_prefix(checkpoint: Checkpoint) -> bool:
    return any(PREFIX in name for name in checkpoint.tensors) and has_nvfp4(checkpoint)


def strip(original: Original, model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    tensors = original(*args, **kwargs)
    return {name.replace(PREFIX, ""): load for name, load in tensors.items() if not OTHER_TOWERS.search(name)}


def fixed(upstream: Upstream) -> bool:
    early = getattr(upstream["ModelBase"], "filter_tensors", None)
    return early is not None and PREFIX not in early((f"model.{PREFIX}norm.weight", None))[0]


PATCH = Patch(status=Backport(), applies=has_prefix, hooks={"TextModel.index_tensors": strip}, fixed=fixed)
