"""Estimates how sensitive the predictions are to each weight: the diagonal Fisher information. For workers only.

With labels sampled from the model's own predictions, a weight's squared gradient is on average the curvature of the KL
in that weight. Only its row and column sums are kept, which take little memory and have less noise.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from portkit.checkpoint import Checkpoint
from portkit.checkpoint.quantization import decoded
from portkit.errors import first_line, format_size
from portkit.reference import loading, miniature, modeling
from portkit.reference.lazy_weights import load_all
from portkit.system.machine import cores, usable_memory
from portkit.system.worker import server
from portkit.system.workspace import workspace


def save_curvatures(checkpoint: Checkpoint, passages: list[list[int]], folder: Path, trust_remote_code: bool) -> None:
    """Save a checkpoint with curvatures in place of its matrices, so that the converter maps them like the weights."""
    if (needed := loading.float32_bytes(checkpoint)) > usable_memory():
        raise loading.Unavailable(
            f"Its gradients need {format_size(needed)} of memory, and {format_size(usable_memory())} is free."
        )
    torch.set_num_threads(cores())
    with workspace(folder.parent) as scratch:
        load_all(model := loading.load_model(checkpoint, scratch, trust_remote_code).requires_grad_(False))
        sums: dict[Any, list[Any]] = {each: [0, 0] for each in model.parameters() if each.ndim > 1}
        for matrix, matrix_sums in sums.items():
            matrix.requires_grad_().register_post_accumulate_grad_hook(partial(_accumulate_squares, matrix_sums))
        generator = torch.Generator().manual_seed(0)
        try:
            for done, ids in enumerate(passages, 1):
                predicted = modeling.outputs(model, input_ids=torch.tensor([ids]))[0].log_softmax(-1)
                labels = torch.multinomial(predicted.detach().exp(), 1, generator=generator)
                (predicted.gather(1, labels).sum() / (2 * len(ids) * len(passages)) ** 0.5).backward()
                server.send("done", done)
        except Exception as error:
            raise loading.Unavailable(f"transformers gives no gradients for it: {first_line(error)}") from error
        for matrix, (rows, columns) in sums.items():
            curvature = (
                rows * (columns / rows.sum(-2, keepdim=True).clamp(min=1e-30)) if torch.is_tensor(rows) else 0 * matrix
            )
            matrix.data = curvature.detach().bfloat16()
        miniature.save(model, decoded(checkpoint), folder)


def _accumulate_squares(sums: list[Any], matrix: Any) -> None:
    squares, matrix.grad = matrix.grad.square_(), None
    sums[:] = sums[0] + squares.sum(-1, keepdim=True), sums[1] + squares.sum(-2, keepdim=True)
