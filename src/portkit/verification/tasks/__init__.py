"""How each kind of model is run and compared. A new kind is a new file here, and an entry in TASKS."""

from portkit.gguf_file.model import GgufModel
from portkit.verification.reference import Reference
from portkit.verification.tasks import generation, load_only, vectors
from portkit.verification.tasks.task import Task

TASKS = (vectors.TASK, load_only.TASK, generation.TASK)


def task_of(model: GgufModel, reference: Reference) -> Task:
    return next(task for task in TASKS if task.fits(model, reference))
