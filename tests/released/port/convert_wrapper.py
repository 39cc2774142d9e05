"""A user's port, written against the released portkit, with imports copied from its built-in patches."""

from portkit.checkpoint.adapter import pairs
from portkit.checkpoint.quantization import has_nvfp4
from portkit.errors import InputError
from portkit.patches import gpt2_masks
from portkit.patching import Ours, Patch, Pending, always, current, editing_metadata, stand_aside
from portkit.wrappers import hf


def sign(metadata):
    from portkit.reference import modeling
    from portkit.reference.adapter_fit import pattern_keys

    if has_nvfp4(checkpoint := current().checkpoint) or not (callable(pairs) and callable(pattern_keys)):
        raise InputError("Not for this model.")
    metadata["general.author"] = type(modeling.skeleton(checkpoint)).__name__


def watch(original, model, *args, **kwargs):
    stand_aside()
    return original(*args, **kwargs)


PATCHES = (
    gpt2_masks.PATCH,
    Patch(status=Ours(), applies=always, hooks=editing_metadata(sign)),
    Patch(name="watch", status=Pending(), applies=always, hooks={"LlamaModel.modify_tensors": watch}),
)

if __name__ == "__main__":
    hf.main(PATCHES)
