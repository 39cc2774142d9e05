"""Upstream takes every GPT-BigCode for multi-query, and one with a key for each head doesn't load."""

from typing import Any

from portkit.patching import Checkpoint, Metadata, Original, Patch, Pending, Upstream, samples, stand_aside

KEY = "{arch}.attention.head_count_kv"


def has_all_heads(checkpoint: Checkpoint) -> bool:
    family = checkpoint.model_type == "gpt_bigcode" and not checkpoint.adapter
    return family and checkpoint.settings.get("multi_query") is False


def count_heads(original: Original, model: Any) -> None:
    original()
    Metadata(model.gguf_writer)[KEY] = model.hparams["n_head"]


def group_by_role(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    """transformers keeps each head's query, key and value together; the runtime, all the queries."""
    if ".attn.c_attn." in name:
        data = data.reshape(model.hparams["n_head"], 3, -1).transpose(0, 1).reshape(data.shape)
    else:
        stand_aside()
    return original(data, name, bid)


def fixed(upstream: Upstream) -> bool:
    sample = samples.family("GPTBigCodeForCausalLM", multi_query=False, n_head=2).with_config(model_type="gpt_bigcode")
    return sample.convert(upstream).metadata.get(KEY) == 2


PATCH = Patch(
    status=Pending(),
    applies=has_all_heads,
    hooks={"StarCoderModel.set_gguf_parameters": count_heads, "StarCoderModel.modify_tensors": group_by_role},
    fixed=fixed,
)
