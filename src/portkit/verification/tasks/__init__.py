"""How each kind of model is run and compared. A new kind is a new file here, and an entry in TASKS."""

from portkit.gguf_file.model import Model
from portkit.verification.evaluation import Engine
from portkit.verification.standards import Standard
from portkit.verification.tasks import generation, unrun, vectors
from portkit.verification.tasks.task import Task

TASKS = (vectors.TASK, unrun.TASK, generation.TASK)


def task_of(model: Model, standard: Standard, engine: Engine) -> Task:
    return next(task for task in TASKS if task.fits(model, standard, engine))
