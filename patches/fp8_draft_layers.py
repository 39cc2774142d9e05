"""With `--outtype auto`, upstream keeps a draft (MTP) layer in FP8, and the runtime then fails on its scales.

Hidden from the step that keeps FP8, such a layer is decoded to float by the next.
"""

from typing import Any

from portkit.patching import Checkpoint, Original, Patch, Pending, Upstream, is_draft


def has_fp8_draft(checkpoint: Checkpoint) -> bool:
    return any(
        "mtp." in name and info.dtype == "F8_E4M3"
        for name, info in checkpoint.tensors.items()
        if name.endswith(".weight")
    )


def hide_draft(original: Original, model: Any) -> None:
    tensors = model.model_tensors
    hidden = {name: tensors.pop(name) for name in list(tensors) if is_draft(model, name)}
    original()
    tensors.update(hidden)


def fixed(upstream: Upstream) -> bool:
    """Older commits keep no FP8 at all."""
    return not hasattr(upstream["gguf.GGMLQuantizationType"], "F8_E4M3")


PATCH = Patch(
    status=Pending(), applies=has_fp8_draft, hooks={"ModelBase._prepare_fp8_e4m3_tensors": hide_draft}, fixed=fixed
)
