"""Encoders that no other task can run. They are only loaded."""

from collections.abc import Iterator

from portkit.findings import NOT_RUN
from portkit.gguf_file.model import Model
from portkit.verification.evaluation import Engine
from portkit.verification.probe import ABSENT, Probe
from portkit.verification.report import Check
from portkit.verification.standards import Standard
from portkit.verification.tasks.task import Subject, Task


def fits(model: Model, standard: Standard, engine: Engine) -> bool:
    stacks = {name.partition(".")[0] for name in model.tensors}
    if "dec" in stacks:
        return not isinstance(engine, Probe)
    return model.header.setting("attention.causal") is False or "enc" in stacks


def compare(subject: Subject) -> Iterator[Check]:
    reason = "The source has no tokenizer.json, or is of no kind whose outputs portkit compares."
    yield Check("logits", NOT_RUN, detail=reason if isinstance(subject.engine, Probe) else ABSENT)


TASK = Task(fits=fits, run=None, compare=compare)
