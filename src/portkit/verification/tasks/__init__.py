"""How each kind of model is run and compared. A new kind is a new file here, and an entry in TASKS."""

from portkit.gguf_file.header import Header
from portkit.verification.tasks import encoder, generation
from portkit.verification.tasks.task import Task

TASKS = (encoder.TASK, generation.TASK)


def task_of(header: Header) -> Task:
    return next(task for task in TASKS if task.fits(header))
