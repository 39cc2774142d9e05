"""A user's port, written from the docs of the release 168886c."""

from portkit.patches import tokenizer_bos, tokenizer_splitting
from portkit.patching import Ours, Patch, Pending, always, current, editing_metadata, is_draft, samples, stand_aside
from portkit.wrappers import hf


def sign(metadata):
    from portkit.patching import reference

    checkpoint = current().checkpoint
    metadata["general.author"] = f"{checkpoint.config['model_type']} {reference.setting(checkpoint, 'hidden_size')}"


def watch(original, model, tensor, name, layer):
    if not is_draft(model, name):
        stand_aside()
    return original(tensor, name, layer)


def is_signed(upstream):
    return "general.author" in samples.llama().convert(upstream).metadata


SIGN = Patch(name="sign", status=Pending(), applies=always, hooks=editing_metadata(sign), fixed=is_signed)
WATCH = Patch(name="watch", status=Ours(), applies=always, hooks={"LlamaModel.modify_tensors": watch}, after=SIGN)
PATCHES = (tokenizer_bos.PATCH, SIGN, WATCH)
SOMETIMES = (tokenizer_splitting.PATCH,)

if __name__ == "__main__":
    hf.main(PATCHES)
