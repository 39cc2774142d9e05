"""Pip multiplies its embeddings by a constant, and llama.cpp's Llama doesn't."""

from portkit.patching import Ours, Patch, stand_aside
from portkit.wrappers import hf


def has_gain(checkpoint):
    return "embedding_gain" in checkpoint.settings


def fold_gain(original, model, data, name, bid):
    if not name.endswith("embed_tokens.weight"):
        stand_aside()
        return original(data, name, bid)
    return original(data * model.hparams["embedding_gain"], name, bid)


PATCHES = (Patch(name="pip_gain", status=Ours(), applies=has_gain, hooks={"LlamaModel.modify_tensors": fold_gain}),)

if __name__ == "__main__":
    hf.main(PATCHES)
