"""The fallback for encoders that no other task can run: the file is loaded, but its outputs aren't compared."""

from portkit.checks import NOT_RUN, Check
from portkit.gguf_file.model import GgufModel
from portkit.verification.reference import Reference
from portkit.verification.tasks.task import Task


def fits(model: GgufModel, reference: Reference) -> bool:
    stacks = {name.partition(".")[0] for name in model.tensors}
    return "dec" not in stacks and (model.header.setting("attention.causal") is False or "enc" in stacks)


def with_reason(reason: str) -> Task:
    """Return a task that only loads the file, and gives this reason for not comparing its outputs."""
    return Task(fits=fits, run=None, compare=lambda _: [Check("logits", NOT_RUN, detail=reason)])


TASK = with_reason("The source has no tokenizer.json, or is of no kind whose outputs portkit compares.")
