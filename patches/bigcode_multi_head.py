"""Upstream assumes that every GPT-BigCode uses multi-query attention, so a multi-head one doesn't load."""

from typing import Any

from portkit.patching import Checkpoint, Metadata, Original, Patch, Pending, Upstream, samples, stand_aside

KEY = "{arch}.attention.head_count_kv"


def is_multi_head(checkpoint: Checkpoint) -> bool:
    family = checkpoint.model_type == "gpt_bigcode" and not checkpoint.adapter
    return family and checkpoint.settings.get("multi_query") is False


def write_kv_heads(original: Original, model: Any) -> None:
    original()
    Metadata(model.gguf_writer)[KEY] = model.hparams["n_head"]


def regroup_qkv(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    """Regroup the fused QKV weight from transformers' order (head by head) to the runtime's (all queries first)."""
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
    applies=is_multi_head,
    hooks={"StarCoderModel.set_gguf_parameters": write_kv_heads, "StarCoderModel.modify_tensors": regroup_qkv},
    fixed=fixed,
)
