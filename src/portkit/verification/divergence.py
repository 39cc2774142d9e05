"""Finds the first layer at which llama.cpp and transformers part."""

import tempfile
from pathlib import Path
from typing import Any

from portkit.verification.evaluation import Passages
from portkit.verification.probe import Probe
from portkit.verification.standards import Original

# A right layer's relative error reaches 2e-4, from the runtime's 16-bit tables for activations, and grows slowly.
NOISE, JUMP = 1e-3, 3


def first_parting(
    probe: Probe, gguf: Path, passages: Passages, room: int, original: Original
) -> tuple[str, dict[str, Any]]:
    """A sentence, and its figures."""
    probe.trial.runtime.reporter.step("Looking for the first layer that parts")
    folder = Path(tempfile.mkdtemp(dir=probe.scratch))
    # Every token is an output, or the last layer would leave out the others.
    whole = Passages(passages.tokens[:1], passages.bos, 0, passages.positions)
    _, answer = probe.run(gguf, whole, room=room, logits="", layers=f"{folder}/")
    paths = {layer: folder / str(layer) for layer in answer.get("layers", ())}
    errors = original.run("compare_layers", probe.trial, passages, paths) if paths else {}
    if not errors:
        return "This architecture's layers can't be matched with transformers', so where they part is unknown.", {}
    steps = list(zip(errors, [0.0, *errors.values()], errors.values(), strict=False))
    figures, above = {"layer_errors": list(errors.values())}, [step for step in steps if not step[2] <= NOISE]
    if not above:
        return (
            f"No layer parts (the last has a relative error of {steps[-1][2]:.1e}), so the cause lies after them: "
            "in the last norm, the head, or a scale or cap on the logits.",
            figures,
        )
    layer, before, after = next((step for step in above if not step[2] <= JUMP * step[1]), above[0])
    text = f"the relative error is {before:.1e} before it and {after:.1e} after it"
    return f"The outputs first part at layer {layer}: {text}.", figures | {"first_layer": layer}
