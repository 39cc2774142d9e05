"""Turns a matrix's inputs into what GPTQ needs: their Hessian, and a correction for earlier errors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from portkit.quantization.gptq import Feedback
from portkit.reference import layers

BAND = 1024  # columns. Only the bands of the Hessian's lower triangle are computed.
LEAST_DAMPING = 0.02  # as a share of the diagonal. The number of columns for each token is added to it.


def _device() -> str:
    return "cuda" if layers.device() == "cuda" else "cpu"


@dataclass
class InputStatistics:
    """Holds one matrix's inputs, in batches. Matrices with the same inputs, such as q, k and v, share it."""

    rounded: list[Any]  # in the model as far as it is rounded
    exact: list[Any]  # for the same tokens, or none
    columns: Any  # their order in the GGUF
    feedbacks: dict[int, Feedback] = field(default_factory=dict)  # by the size of a group
    drifts: dict[int, Any] = field(default_factory=dict)  # by half of the text

    def is_of(self, rounded: list[Any], columns: Any) -> bool:
        in_same_order = columns is self.columns or (isinstance(columns, slice) and isinstance(self.columns, slice))
        return in_same_order and len(rounded) == len(self.rounded) and all(map(torch.equal, rounded, self.rounded))

    def _on_device(self, values: Any) -> Any:
        return values.to(_device())[:, self.columns]

    def feedback(self, group: int) -> Feedback:
        if group not in self.feedbacks:
            self.feedbacks[group] = Feedback.of(self._hessian(), group)
        return self.feedbacks[group]

    def _hessian(self) -> Any:
        """Return the inputs' second moments. The fewer the tokens, the less their correlations count."""
        width, tokens = self.rounded[0].shape[1], sum(int(each.any(1).sum()) for each in self.rounded)
        hessian = torch.zeros(width, width, device=_device())
        for values in map(self._on_device, self.rounded):
            for end in range(BAND, width + BAND, BAND):
                hessian[end - BAND : end, :end].addmm_(values[:, end - BAND : end].T, values[:, :end])
        for end in range(BAND, width, BAND):
            hessian[end - BAND : end, end:] = hessian[end:, end - BAND : end].T
        diagonal = hessian.diagonal()
        floor = 0.01 * diagonal.median() + 1e-6 * diagonal.mean()  # for a column that the text never uses
        diagonal.mul_(1 + LEAST_DAMPING + width / max(1, tokens)).add_(floor)
        return hessian

    def correction(self, rows: Any, feedback: Feedback, residual_errors: list[Callable[[], Any]]) -> Any:
        """Return the change to the rows that makes up for the error of their inputs.

        If their outputs are added to the residual stream, `residual_errors` gives its error for each batch.
        """
        rows = rows.to(_device())
        if not self.exact[1:]:
            return torch.zeros_like(rows)
        halves = [self._missing_outputs(rows, half) for half in range(2)]
        for number, error in enumerate(residual_errors):
            halves[number % 2].addmm_(error().to(_device()).T, self._on_device(self.rounded[number]))
        return feedback.regress(*halves)

    def _missing_outputs(self, rows: Any, half: int) -> Any:
        """Return what the rows' outputs lack on one half of the rounded inputs, multiplied by those inputs."""
        pairs = zip(*(map(self._on_device, each[half::2]) for each in (self.exact, self.rounded)), strict=True)
        if half not in self.drifts and 2 * len(rows) < rows.shape[1]:
            return sum(rows @ (exact - rounded).T @ rounded for exact, rounded in pairs)
        if half not in self.drifts:
            self.drifts[half] = sum((exact - rounded).T @ rounded for exact, rounded in pairs)
        return rows @ self.drifts[half]
