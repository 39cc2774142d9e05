"""torch.compile and distributed training put prefixes into tensor names, which upstream can't map."""

import re
from functools import partial

from portkit.patching import WRAPPERS, Checkpoint, Patch, Pending, Upstream, renaming, samples

STARTS = (  # what "model." becomes under each kind of wrapper
    "_orig_mod.model.", "module._orig_mod.model.", "_forward_module.model.", "base_model.model.model.",
    "_fsdp_wrapped_module.model._orig_mod.", "model._fsdp_wrapped_module._checkpoint_wrapped_module.",
)  # fmt: skip


def has_prefixes(checkpoint: Checkpoint) -> bool:
    return not checkpoint.adapter and any(name != tensor.key for name, tensor in checkpoint.tensors.items())


def fixed(upstream: Upstream) -> bool:
    usual = samples.llama()
    wrapped = (usual.renamed(partial(re.sub, r"^model\.", start)) for start in STARTS)
    return all(sample.convert(upstream).has_tensors_of(usual.convert(upstream)) for sample in wrapped)


PATCH = Patch(status=Pending(), applies=has_prefixes, hooks=renaming(lambda name: WRAPPERS.sub("", name)), fixed=fixed)
