"""Finds the first layer at which llama.cpp and transformers diverge."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from portkit.gguf_file.model import GgufModel
from portkit.runtime.engine import Engine, Passages, Unsupported
from portkit.system import worker
from portkit.verification.tasks.task import Subject

if TYPE_CHECKING:
    from portkit.verification import reference_jobs
else:
    reference_jobs = worker.module("portkit.verification.reference_jobs")

# A correct layer's relative error reaches 2e-4, from the runtime's 16-bit tables for activations, and grows slowly.
NOISE, JUMP = 1e-3, 3


def _record_layers(engine: Engine, model: GgufModel, passages: Passages, folder: Path) -> None:
    # Request an output for every token, since the last layer skips tokens without one.
    whole = replace(passages, tokens=passages.tokens[:1], first=0)
    engine.probe().run(model.first, whole, logits="", encoder_layers=f"{folder}/encoder-", layers=f"{folder}/decoder-")


def find_first_divergence(subject: Subject, passages: Passages) -> tuple[str, dict[str, Any]]:
    """Return a sentence on where the layers first diverge, and its figures."""
    original = subject.reference.original
    assert original
    try:
        probe = subject.engine.probe()
    except Unsupported as error:
        return f"The first layer that diverges was not looked for. {error}", {}
    probe.runtime.reporter.step("Looking for the first layer that diverges")
    folder = Path(tempfile.mkdtemp(dir=probe.scratch))
    subject.run_exactly(partial(_record_layers, passages=passages, folder=folder))
    for stack in ("encoder", "decoder"):
        paths = {int(path.name.partition("-")[2]): path for path in folder.glob(f"{stack}-*")}
        errors = (
            original.run(reference_jobs.compare_layers, passages, dict(sorted(paths.items())), stack) if paths else {}
        )
        text, figures = describe_divergence(
            errors, "the last norm, the head or the pooling, or a scale or cap on the logits"
        )
        if "first_layer" in figures and stack == "encoder":
            return f"In the encoder: {text}", figures
    return text, figures


def describe_divergence(errors: dict[int, float], after_layers: str) -> tuple[str, dict[str, Any]]:
    """Say where the layers diverge, from each one's relative error. `after_layers` names the steps that follow them."""
    if not errors:
        return "This architecture's layers can't be matched with transformers', so where they diverge is unknown.", {}
    steps = list(zip(errors, [0.0, *errors.values()], errors.values(), strict=False))
    figures, above = {"layer_errors": list(errors.values())}, [step for step in steps if not step[2] <= NOISE]
    if not above:
        return (
            f"No layer diverges (the last has a relative error of {steps[-1][2]:.1e}), so the cause lies after them: "
            f"in {after_layers}.",
            figures,
        )
    layer, before, after = next((step for step in above if not step[2] <= JUMP * step[1]), above[0])
    text = f"the relative error is {before:.1e} before it and {after:.1e} after it"
    return f"The outputs first diverge at layer {layer}: {text}.", figures | {"first_layer": layer}
