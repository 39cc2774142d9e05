"""Upstream mistakes a dense Nemotron-H for a mixture of experts, and writes a file that doesn't load.

It tests for the key `num_experts_per_tok`, which transformers 5 adds to every config as a class default.
"""

from typing import Any

from portkit.patching import Checkpoint, InputError, Patch, Pending, Upstream, current, editing_hparams

EXPERT_KEYS = (
    "num_experts_per_tok", "n_routed_experts", "n_shared_experts", "moe_intermediate_size", "moe_latent_size",
    "moe_shared_expert_intermediate_size", "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor",
)  # fmt: skip


def config_has_experts(checkpoint: Checkpoint) -> bool:
    layers = checkpoint.settings.get("layers_block_type") or checkpoint.settings.get("hybrid_override_pattern") or ""
    return "E" in layers or "moe" in layers


def is_dense(checkpoint: Checkpoint) -> bool:
    if checkpoint.model_type != "nemotron_h":
        return False
    if not checkpoint.tensors:  # an adapter's base may come without weights
        return not config_has_experts(checkpoint)
    return not any(".experts." in name for name in checkpoint.tensors)


def drop_expert_keys(hparams: dict[str, Any]) -> None:
    if config_has_experts(current().checkpoint):
        raise InputError(
            "config.json has expert layers in its layer pattern, but the weights hold no expert tensor. "
            "Download the weights again, or restore the config that was saved with them."
        )
    for key in EXPERT_KEYS:
        hparams.pop(key, None)


def fixed(upstream: Upstream) -> bool:
    sizes = {"hidden_size": 64, "head_dim": 64, "mamba_num_heads": 1, "n_groups": 1, "num_hidden_layers": 3}
    model = upstream.trial(
        "NemotronHModel",
        architectures=["NemotronHForCausalLM"],
        hybrid_override_pattern="M-*",
        num_experts_per_tok=2,
        **sizes,
    )
    return not model.is_moe


PATCH = Patch(
    status=Pending(), applies=is_dense, hooks=editing_hparams("NemotronHModel", drop_expert_keys), fixed=fixed
)
