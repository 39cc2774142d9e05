"""Upstream ignores `rope_interleave`: the runtime rotates pairs, but DeepSeek-style models may rotate halves."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside, weight

QUERIES, KEYS = ("self_attn.q_proj.weight", "self_attn.q_b_proj.weight"), "self_attn.kv_a_proj_with_mqa.weight"
FAMILIES = ("deepseek_v3", "glm4_moe_lite", "youtu")  # in which transformers reads the setting


def rotates_halves(checkpoint: Checkpoint) -> bool:
    halves = checkpoint.settings.get("rope_interleave") is False
    return halves and checkpoint.model_type in FAMILIES and not checkpoint.adapter


def interleave(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    """Interleave the RoPE rows, which are the last rows of each query head and of the single key head."""
    import torch

    if not name.endswith((*QUERIES, KEYS)):
        stand_aside()
        return original(data, name, bid)
    heads, size = 1 if name.endswith(KEYS) else model.hparams["num_attention_heads"], model.hparams["qk_rope_head_dim"]
    rows = torch.arange(data.shape[0]).reshape(heads, -1)
    rows[:, -size:] = rows[:, -size:].reshape(heads, 2, -1).transpose(1, 2).reshape(heads, size).clone()
    return original(data[rows.flatten().tolist()], name, bid)


def fixed(upstream: Upstream) -> bool:
    latent = dict(kv_lora_rank=8, q_lora_rank=8, qk_nope_head_dim=8, qk_rope_head_dim=8, v_head_dim=8)
    sample = samples.family("DeepseekV3ForCausalLM", num_experts_per_tok=1, **latent)
    sample = sample.with_tensors({f"model.layers.0.{KEYS}": weight(16, samples.WIDTH)})
    halves, pairs = (sample.with_config(model_type=FAMILIES[0], rope_interleave=each) for each in (False, True))
    return bool((written := halves.convert(upstream)).tensors) and not written.has_tensors_of(pairs.convert(upstream))


PATCH = Patch(
    status=Pending(), applies=rotates_halves, hooks={"DeepseekV2Model.modify_tensors": interleave}, fixed=fixed
)
