"""Computes the reference output of an embedding model, a reranker or a classifier. For workers only."""

import inspect
from typing import Any

import torch

from portkit.checkpoint import Checkpoint, tensors
from portkit.checkpoint.headers import read_tensors
from portkit.checkpoint.sentence_modules import Module
from portkit.errors import InputError
from portkit.reference import modeling


def dense_weights(checkpoint: Checkpoint, module: Module) -> dict[str, Any]:
    """Return the weight and any bias of `checkpoint`'s Dense `module`. An inspected hub model gets zeros."""
    if not (name := module.weights(checkpoint.files)):
        shape = (module.config["out_features"], module.config["in_features"])
        return {"weight": torch.zeros(shape)} | (
            {"bias": torch.zeros(shape[0])} if module.config.get("bias", True) else {}
        )
    weights = {
        info.key.removeprefix("linear."): tensors.load(info) for info in read_tensors(checkpoint.files[name], name)
    }
    if weights.keys() - {"bias"} != {"weight"}:
        raise InputError(f"{name} is not a plain Dense module: it holds {', '.join(weights)}. llama.cpp can't run it.")
    return dict(sorted(weights.items(), reverse=True))


def embedding(checkpoint: Checkpoint, model: Any, ids: list[int]) -> Any:
    """Return the embedding as sentence-transformers computes it. Without its config files, use mean pooling."""
    hidden = modeling.states(model, input_ids=torch.tensor([ids]))[0]
    (mode,) = checkpoint.sentence.pooling or ("mean",)
    vector = {"mean": hidden.mean(0), "cls": hidden[0], "lasttoken": hidden[-1]}[mode]
    for module in checkpoint.sentence.after:
        if module.kind == "Dense":
            weights = (tensor.float() for tensor in dense_weights(checkpoint, module).values())
            output = getattr(torch.nn, module.activation)()(torch.nn.functional.linear(vector, *weights))
            vector = output + vector if module.config.get("use_residual") else output
        elif module.kind == "Normalize":
            vector = torch.nn.functional.normalize(vector, dim=0)
        elif module.kind != "Dropout":
            raise NotImplementedError(f"portkit has no reference for the module {module.kind}")
    return vector


def scores(model: Any, ids: list[int], types: list[int], words: list[int]) -> Any:
    """Return the head's logits or, for a language model, the softmax over the next-token logits of `words`."""
    inputs = {"input_ids": torch.tensor([ids])}
    if words:
        logits = model(**inputs).logits[0, -1, words]
        return torch.nn.functional.pad(logits, (0, 2 - len(words))).softmax(-1)  # one word's logit is set against 0
    if any(types) and "token_type_ids" in inspect.signature(model.base_model.forward).parameters:
        inputs["token_type_ids"] = torch.tensor([types])
    return model(**inputs).logits[0]
