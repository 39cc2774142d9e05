"""How each kind of model is run and compared. A new kind is a new file here, and an entry in TASKS."""

from portkit.gguf_file.model import Model
from portkit.verification.tasks import encoder, generation
from portkit.verification.tasks.task import Task

TASKS = (encoder.TASK, generation.TASK)


def task_of(model: Model) -> Task:
    return next(task for task in TASKS if task.fits(model))
