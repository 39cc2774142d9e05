"""Turns a matrix's inputs into what GPTQ needs: their Hessian, and a correction for earlier errors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from portkit.quantization.gptq import Feedback
from portkit.reference import layers

BAND = 1024  # columns. Only the bands of the Hessian's lower triangle are computed.
LEAST_DAMPING, DAMPING = 0.02, 3  # the diagonal grows by the share LEAST_DAMPING + DAMPING * columns / tokens
NORM_CAP = 30  # a token's squared norm is capped at this many times the median


def _device() -> str:
    return "cuda" if layers.device() == "cuda" else "cpu"


def _token_weights(values: Any) -> Any:
    """Return a factor for each token, which caps its norm.

    Many models have massive activations at a few tokens, with up to 100,000 times the usual squared norm. Uncapped,
    those tokens would decide the correction, and it would harm all the others.
    """
    squares = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_()
    return (NORM_CAP * squares[squares > 0].median() / squares).nan_to_num_(1).clamp_(max=1).sqrt_()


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

    def _batch(self, number: int) -> tuple[Any, Any]:
        """Return a batch's rounded inputs, on the device and with their norms capped, and the factors that cap them."""
        values = self.rounded[number].to(_device())[:, self.columns]
        return values * (weights := _token_weights(values)), weights

    def feedback(self, group: int) -> Feedback:
        if group not in self.feedbacks:
            # Only Feedback.of holds the Hessian, so that it can free it early.
            hessians = [self._hessian()]
            damping = self._damping(hessians[0].diagonal())
            self.feedbacks[group] = Feedback.of(hessians.pop(), group, damping)
        return self.feedbacks[group]

    def _damping(self, diagonal: Any) -> Any:
        """Return what to add to the Hessian's diagonal. The fewer the tokens, the less their correlations count."""
        tokens = sum(int(each.any(1).sum()) for each in self.rounded)
        floor = 0.01 * diagonal.median() + 1e-6 * diagonal.mean()  # for a column that the text never uses
        return (LEAST_DAMPING + DAMPING * len(diagonal) / max(1, tokens)) * diagonal + floor

    def _hessian(self) -> Any:
        """Return the inputs' second moments."""
        width = self.rounded[0].shape[1]
        hessian = torch.zeros(width, width, device=_device())
        for values, _ in map(self._batch, range(len(self.rounded))):
            for end in range(BAND, width + BAND, BAND):
                hessian[end - BAND : end, :end].addmm_(values[:, end - BAND : end].T, values[:, :end])
        for end in range(BAND, width, BAND):
            hessian[end - BAND : end, end:] = hessian[end:, end - BAND : end].T
        return hessian

    def correction(self, rows: Any, feedback: Feedback, residual_errors: list[Callable[[], Any]]) -> Any:
        """Return the change to the rows that makes up for the error of their inputs.

        If their outputs are added to the residual stream, `residual_errors` gives its error for each batch.
        """
        rows = rows.to(_device())
        if not self.exact[1:]:
            return torch.zeros_like(rows)
        halves = [self._missing_outputs(rows, half) for half in range(2)]
        for number, residual_error in enumerate(residual_errors):
            values, weights = self._batch(number)
            error = residual_error().to(_device()) * weights
            halves[number % 2].addmm_(error.mul_(_token_weights(error)).T, values)
        return feedback.regress(*halves)

    def _missing_outputs(self, rows: Any, half: int) -> Any:
        """Return what the rows' outputs lack on one half of the rounded inputs, multiplied by those inputs."""
        pairs = map(self._error_and_inputs, range(half, len(self.rounded), 2))
        if half not in self.drifts and 2 * len(rows) < rows.shape[1]:
            return sum(rows @ error.T @ values for error, values in pairs)
        if half not in self.drifts:
            self.drifts[half] = sum(error.T @ values for error, values in pairs)
        return rows @ self.drifts[half]

    def _error_and_inputs(self, number: int) -> tuple[Any, Any]:
        values, weights = self._batch(number)
        return (self.exact[number].to(_device())[:, self.columns] * weights).sub_(values), values
