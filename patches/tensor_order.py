"""Upstream writes tensors in shard order, so the same weights give a different file when sharded differently."""

from typing import Any

from portkit.patching import Original, Ours, Patch, always, stand_aside


def sort_by_name(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    names = sorted(model.model_tensors)
    if names == list(model.model_tensors):
        stand_aside()
    model.model_tensors = {name: model.model_tensors[name] for name in names}


PATCH = Patch(status=Ours(), applies=always, hooks={"ModelBase.__init__": sort_by_name})
