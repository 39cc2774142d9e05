"""Upstream reads GPT-2's context from `n_ctx`, which new configs lack, and ignores `n_inner`."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream


def differs_from_published(checkpoint: Checkpoint) -> bool:
    config = checkpoint.settings
    context_unknown = "n_ctx" not in config or config["n_ctx"] != config.get("n_positions", 1024)
    return checkpoint.model_type == "gpt2" and (context_unknown or bool(config.get("n_inner")))


def set_sizes(original: Original, model: Any) -> None:
    model.hparams["n_ctx"] = model.hparams["n_positions"]
    original()
    if inner := model.hparams.get("n_inner"):
        model.gguf_writer.add_feed_forward_length(inner)


def fixed(upstream: Upstream) -> bool:
    model = upstream.trial("GPT2Model", architectures=["GPT2LMHeadModel"], model_type="gpt2", n_positions=7, n_inner=9)
    try:
        model.set_gguf_parameters()
    except KeyError:
        return False
    written = model.gguf_writer.kv_data[0]
    return (written["gpt2.context_length"].value, written["gpt2.feed_forward_length"].value) == (7, 9)


PATCH = Patch(
    status=Pending(), applies=differs_from_published, hooks={"GPT2Model.set_gguf_parameters": set_sizes}, fixed=fixed
)
