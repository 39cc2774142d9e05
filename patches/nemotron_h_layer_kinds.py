"""transformers 5 gives Nemotron-H's layer types new names that upstream doesn't know, so layers get size 0."""

from typing import Any

from portkit.patching import Checkpoint, InputError, Patch, Pending, Upstream, current, editing_hparams

LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}


def is_nemotron_h(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type == "nemotron_h"


def restore_pattern(hparams: dict[str, Any]) -> None:
    settings = current().checkpoint.settings
    kinds = settings.get("layers_block_type") or settings.get("hybrid_override_pattern") or ""
    pattern = "".join(LETTERS.get(kind, kind) for kind in kinds)
    if not set(pattern) <= set("M*-E") or "M" not in pattern or {"-", "E"} <= set(pattern):
        raise InputError(
            f"llama.cpp can't run a Nemotron-H with the layers {pattern!r}: it needs Mamba layers (M), and either "
            "MLP (-) or expert (E) layers but not both. Check the layer pattern in config.json."
        )
    hparams.pop("layers_block_type", None)
    hparams.update(hybrid_override_pattern=pattern, num_hidden_layers=len(pattern))


def fixed(upstream: Upstream) -> bool:
    sizes = {"hidden_size": 64, "head_dim": 64, "mamba_num_heads": 1, "n_groups": 1}
    kinds = ["linear_attention", "mlp", "full_attention"]
    try:
        model = upstream.trial(
            "NemotronHModel", architectures=["NemotronHForCausalLM"], layers_block_type=kinds, **sizes
        )
    except KeyError:
        return False
    return (model._ssm_layers, model._mlp_layers, model._attn_layers) == ([0], [1], [2])


PATCH = Patch(
    status=Pending(), applies=is_nemotron_h, hooks=editing_hparams("NemotronHModel", restore_pattern), fixed=fixed
)
