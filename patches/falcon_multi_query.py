"""Upstream ignores Falcon's `multi_query` and reads `num_kv_heads`, which transformers fills in but doesn't use."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, editing_hparams, samples


def has_one_key_head(checkpoint: Checkpoint) -> bool:
    settings = checkpoint.settings
    multi_query = settings.get("multi_query", True) and not settings.get("new_decoder_architecture")
    return checkpoint.model_type == "falcon" and bool(multi_query) and settings.get("num_kv_heads") != 1


def force_mqa(hparams: dict[str, Any]) -> None:
    hparams["num_kv_heads"] = 1


def fixed(upstream: Upstream) -> bool:
    sample = samples.family("FalconForCausalLM", model_type="falcon", multi_query=True, num_kv_heads=2)
    return sample.with_config(head_dim=None).convert(upstream).metadata.get("{arch}.attention.head_count_kv") == 1


PATCH = Patch(status=Pending(), applies=has_one_key_head, hooks=editing_hparams("FalconModel", force_mqa), fixed=fixed)
