"""Encoders, alone or before a decoder. They are loaded, and not run."""

from collections.abc import Iterator

from portkit.findings import NOT_RUN
from portkit.gguf_file.model import Model
from portkit.verification.report import Check
from portkit.verification.tasks.task import Subject, Task


def is_encoder(model: Model) -> bool:
    return model.header.setting("attention.causal") is False or any(name.startswith("enc.") for name in model.tensors)


def compare(subject: Subject) -> Iterator[Check]:
    yield Check("logits", NOT_RUN, detail="An encoder model has no logits to compare.")


TASK = Task(fits=is_encoder, runs=False, compare=compare)
