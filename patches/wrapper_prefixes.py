"""torch.compile and distributed training put prefixes into tensor names, which upstream can't map."""

from portkit.patching import WRAPPERS, Checkpoint, Patch, Pending, renaming


def has_prefixes(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any(name != tensor.key for name, tensor in checkpoint.tensors.items())


PATCH = Patch(status=Pending(), applies=has_prefixes, hooks=renaming(lambda name: WRAPPERS.sub("", name)))
