"""For a Qwen3.5 without its draft (MTP) tensors, upstream fails an assertion or declares a layer that is absent."""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream


def lacks_draft_layers(checkpoint: Checkpoint) -> bool:
    family = checkpoint.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4_exp"))
    return family and (bool(checkpoint.adapter) or not any("mtp." in name for name in checkpoint.tensors))


def without_draft(original: Original, model: Any, *args: Any, **kwargs: Any) -> None:
    type(model).no_mtp = True
    original(*args, **kwargs)


def fixed(upstream: Upstream) -> bool:
    try:
        model = upstream.trial(
            "Qwen3NextModel", architectures=["Qwen3NextForCausalLM"], num_hidden_layers=1, mtp_num_hidden_layers=1
        )
    except AssertionError:
        return False
    return bool(model.block_count == 1)


PATCH = Patch(
    status=Pending(), applies=lacks_draft_layers, hooks={"Qwen3NextModel.__init__": without_draft}, fixed=fixed
)
