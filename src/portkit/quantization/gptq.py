"""Rounds a matrix with GPTQ (Frantar et al., 2022): each column's error is compensated in the columns still to come.

Columns are rounded one group at a time, the most important group first. A group's step and offset are chosen only when
its turn comes: it is rounded with each of several candidates, and the one with the least loss is kept.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from portkit.gguf_file.types import tensor_type
from portkit.quantization.grids import GRIDS, Grid, as_half, pack

BATCH = 256  # columns whose errors are passed on in one matrix multiplication
# The candidates differ in where they put a group's extreme values: from a share of the range inside the last level, to
# about a level's spacing beyond it. Twice as many candidates gain 1%.
INSIDE, BEYOND = 0.08, 0.9
ON_LONG_SIDE, ON_SHORT_SIDE = 10, 3  # signed types have one more level below zero than above it
FOR_EACH_END = 5  # of a type with an offset


@dataclass(frozen=True)
class Feedback:
    """A damped and factored Hessian, `(I + M) D (I + M)ᵀ`, with its columns in the order in which they are rounded."""

    order: Any
    factor: Any  # I + M, upper triangular: how much of each column's error goes to each later column
    costs: Any  # D: the loss for each column's squared error, once the later columns have compensated it
    damping: Any  # what was added to the Hessian's diagonal, in the columns' own order

    @classmethod
    def of(cls, hessian: Any, group: int, damping: Any = None) -> "Feedback":
        """Factor a Hessian. `damping` has a value for each column, and is added to its diagonal in place."""
        damping = hessian.new_zeros(len(hessian)) if damping is None else damping
        importance = hessian.diagonal().add_(damping).view(-1, group)
        groups = importance.mean(1).argsort(descending=True, stable=True)
        order = (groups[:, None] * group + importance[groups].argsort(dim=1, descending=True, stable=True)).view(-1)
        backwards = order.flip(0)
        hessian = hessian[backwards[:, None], backwards]  # each step frees the one before
        hessian = torch.linalg.cholesky(hessian)
        factor = hessian.flip(0, 1)
        roots = factor.diagonal().clone()
        return cls(order, factor.div_(roots), roots.square(), damping)

    def regress(self, first: Any, second: Any) -> Any:
        """Return the ridge regression's weights for some targets, scaled to what two halves of the text agree on.

        Each argument is one half's targets, multiplied by its inputs. Unscaled, the weights would mostly fit noise.
        """
        solve = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        first, second = (solve(self.factor.T, each[:, self.order], upper=False) for each in (first, second))
        agreed = 4 * ((first * second).sum(0) / self.costs).sum()
        both = first.add_(second)
        damped_squares = (both.square().sum(0) / self.costs).sum()
        weights = solve(self.factor, both.div_(self.costs), upper=True)[:, self.order.argsort()]
        output_squares = damped_squares - weights.square().sum(0) @ self.damping  # of the weights' outputs on the text
        return weights.mul_((agreed / output_squares).nan_to_num_(0, 0, 0).clamp_(min=0))


def round_rows(rows: Any, feedback: Feedback, kind: str) -> Any:
    """Return the blocks of type `kind` that come closest to `rows`, as the Hessian measures distance."""
    grid, factor, per_block = GRIDS[kind], feedback.factor, tensor_type(kind).block // GRIDS[kind].group
    step_units, offset_units = _block_units(rows, grid, per_block)
    weights = rows.T[feedback.order].contiguous()  # a column of the matrix in each row, so that it is contiguous
    carried, levels = torch.zeros_like(weights), torch.empty_like(weights)
    steps, offsets = weights.new_zeros(2, len(weights) // grid.group, len(rows))
    groups = (feedback.order[:: grid.group] // grid.group).tolist()
    for start in range(0, len(weights), BATCH):
        end = min(start + BATCH, len(weights))
        for first in range(start, end, grid.group):
            own, group = slice(first, first + grid.group), groups[first // grid.group]
            shift = torch.linalg.solve_triangular(factor[own, own].T, carried[own], upper=False, unitriangular=True)
            targets, block = weights[own] + shift, group // per_block
            step, offset = _candidates(targets, grid)
            step, offset = grid.storable(step, step_units[block]), grid.storable(offset, offset_units[block])
            levels[own], steps[group], offsets[group] = _round_group(
                targets, step, offset, factor[own, own], feedback.costs[own], grid
            )
            weights[own] -= levels[own] * steps[group] + offsets[group]  # now it holds their errors
            carried[own.stop : end].addmm_(factor[own, own.stop : end].T, weights[own])
        carried[end:].addmm_(factor[start:end, end:].T, weights[start:end])
    return pack(kind, levels[feedback.order.argsort()].T, steps.T, offsets.T, step_units.T, offset_units.T)


def _block_units(rows: Any, grid: Grid, per_block: int) -> tuple[Any, Any]:
    """Return each block's units, such that its widest group gets the largest integers."""
    groups = rows.reshape(len(rows), -1, per_block, grid.group)
    low, high = groups.amin(-1).clamp_(max=0), groups.amax(-1)
    if grid.has_offset:
        step, offset = (high - low) / grid.levels[-1], low.amin(-1)
    else:
        step, offset = torch.maximum(-low, high) / (-grid.levels[0]), torch.zeros_like(low[..., 0])
    step_units, offset_units = (as_half(each / max(1, grid.largest_integer)).T for each in (step.amax(-1), offset))
    return step_units.contiguous(), offset_units.contiguous()


def _candidates(targets: Any, grid: Grid) -> tuple[Any, Any]:
    """Return the steps and offsets to try for each row. They differ in how far past the last level its extremes lie."""
    low, high = targets.aminmax(dim=0)
    first, last, spacing = grid.levels[0], grid.levels[-1], grid.levels[1] - grid.levels[0]
    if grid.has_offset:
        low = low.clamp(max=0) if grid.largest_integer else low
        beyond = torch.linspace(-INSIDE * last / 4, BEYOND, FOR_EACH_END, device=targets.device)
        below, above = torch.cartesian_prod(beyond, beyond).T[..., None]
        step = (high - low) / (last + below + above)
        return step, low + below * step
    places = [
        torch.linspace(first * (1 - INSIDE), first - BEYOND * spacing, ON_LONG_SIDE, device=targets.device),
        torch.linspace(last, last + BEYOND * spacing, ON_SHORT_SIDE, device=targets.device),
    ]
    step = torch.where(-low > high, low, high) / torch.cat(places)[:, None]
    return step, torch.zeros_like(step)


def _round_group(targets: Any, step: Any, offset: Any, factor: Any, costs: Any, grid: Grid) -> tuple[Any, Any, Any]:
    """Round one group with each candidate, and return each row's best levels, step and offset."""
    inverse = torch.where(step == 0, 0, 1 / step)
    errors, levels = step.new_empty(2, len(targets), *step.shape)
    losses, past = torch.zeros_like(step), errors.view(len(targets), -1)
    for column, (target, shares, cost) in enumerate(zip(targets, factor.T.contiguous(), costs.tolist(), strict=True)):
        target = target - offset if grid.has_offset else target
        wanted = (shares[:column] @ past[:column]).view_as(step).add_(target)
        levels[column] = level = grid.nearest(wanted * inverse)
        torch.addcmul(target, level, step, value=-1, out=errors[column])
        missed = wanted.addcmul_(level, step, value=-1)
        losses.addcmul_(missed, missed, value=cost)
    best = losses.argmin(0, keepdim=True)
    return levels.gather(1, best.expand(len(targets), 1, -1))[:, 0], step.gather(0, best)[0], offset.gather(0, best)[0]
