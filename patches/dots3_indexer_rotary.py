"""The runtime rotates halves in dots3-note's indexer, and the model pairs, so a long text attends to other tokens."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, samples, stand_aside, weight

ROTATED = tuple(f"indexer.{name}" for name in ("wq_b.weight", "wk.weight", "k_norm.weight", "k_norm.bias"))


def is_dots3_note(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type.startswith("dots3_note") and not checkpoint.adapter


def pairs_to_halves(original: Original, model: Any, data: Any, name: str, bid: int | None) -> Any:
    """Reorder the RoPE rows, which are the first rows of each of the indexer's heads."""
    import torch

    if not name.endswith(ROTATED):
        stand_aside()
        return original(data, name, bid)
    rows, size = (
        torch.arange(data.shape[0]).reshape(-1, model.hparams["index_head_dim"]),
        model.hparams["qk_rope_head_dim"],
    )
    rows[:, :size] = torch.cat([rows[:, :size:2], rows[:, 1:size:2]], 1)
    return original(data[rows.flatten().tolist()], name, bid)


def fixed(upstream: Upstream) -> bool:
    sliding = dict(q_lora_rank=16, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=16)
    settings = sliding | {f"swa_{key}": size for key, size in sliding.items()} | dict(swa_head_dim=32)
    settings |= dict(index_n_heads=1, index_head_dim=32, index_topk=8, swa_num_attention_heads=2, sliding_window_size=8)
    sample = samples.deepseek(**settings, layer_types=["full_attention"] * 2, scoring_func="sigmoid")
    sample = sample.with_config(architectures=["Dots3NoteForCausalLM"], model_type="dots3_note_trial")
    keys = weight(32, samples.WIDTH)
    written = sample.with_tensors({f"model.layers.0.self_attn.{ROTATED[1]}": keys}).convert(upstream).tensors
    return "blk.0.indexer.attn_k.weight" in written and bool(
        (written["blk.0.indexer.attn_k.weight"] != keys.numpy()).any()
    )


PATCH = Patch(
    status=Pending(), applies=is_dots3_note, hooks={"Dots3NoteModel.modify_tensors": pairs_to_halves}, fixed=fixed
)
