"""Upstream reads GPT-NeoX's `rotary_pct`, which transformers 5 moves into `rope_parameters`."""

from typing import Any

from portkit.patching import Checkpoint, Patch, Pending, Upstream, current, editing_hparams

DEFAULT = 0.25


def is_neox(checkpoint: Checkpoint) -> bool:
    return checkpoint.model_type == "gpt_neox"


def restore_rotary_pct(hparams: dict[str, Any]) -> None:
    checkpoint = current().checkpoint
    settings = checkpoint.settings
    older = settings.get("rotary_pct", settings.get("partial_rotary_factor", DEFAULT))
    hparams["rotary_pct"] = checkpoint.rope.get("partial_rotary_factor", older)


def fixed(upstream: Upstream) -> bool:
    model = upstream.trial(
        "GPTNeoXModel",
        architectures=["GPTNeoXForCausalLM"],
        model_type="gpt_neox",
        hidden_size=64,
        num_attention_heads=4,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    )
    try:
        model.set_gguf_parameters()
    except KeyError:
        return False
    return bool(model.gguf_writer.kv_data[0]["gptneox.rope.dimension_count"].value == 8)


PATCH = Patch(status=Pending(), applies=is_neox, hooks=editing_hparams("GPTNeoXModel", restore_rotary_pct), fixed=fixed)
