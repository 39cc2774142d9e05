"""PEFT names Nemotron-H's layers `model.layers.*`, and upstream's map knows only `backbone.layers.*`."""

from portkit.patching import Backport, Checkpoint, Filter, Item, Patch, Upstream


def has_peft_names(checkpoint: Checkpoint) -> bool:
    adapted = checkpoint.adapter.tensors if checkpoint.adapter else ()
    return checkpoint.model_type == "nemotron_h" and any("model.model.layers." in name for name in adapted)


def rename(original: Filter, cls: type, item: Item) -> Item | None:
    name, load = item
    return original(("backbone." + name.removeprefix("model."), load) if name.startswith("model.layers.") else item)


def fixed(upstream: Upstream) -> bool:
    if not hasattr(upstream["NemotronHModel"], "filter_tensors"):
        return False
    name, _ = upstream["NemotronHModel"].filter_tensors(("model.layers.0.mixer.in_proj.weight", None))
    return bool(name.startswith("backbone."))


PATCH = Patch(status=Backport(), applies=has_peft_names, hooks={"NemotronHModel.filter_tensors": rename}, fixed=fixed)
