"""Rounds a matrix to four bits so that its outputs, and not its weights, change as little as they can.

With H the second moments of the inputs, a row's error e costs e H e. Each group's scale is searched for with its
columns weighted by H. The columns are then rounded one by one, loudest first, and each takes up what it can of the
earlier ones' errors. That is GPTQ, in the form that needs one Cholesky factor and no inverse.

Work is cut into pieces of fixed sizes, so the values do not depend on how many threads share them.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from shardline_kernels.quantized import IQ4_LEVELS, Quantized

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # the built-in `map`, or a thread pool's
Floats = NDArray[np.float32]

EVEN_LEVELS = tuple(range(-8, 8))
UNEVEN_GROUP = 32  # the only group size at which the kernels read a table of levels
DAMPING = 0.03  # is added to the diagonal of H, as a share of its mean
SHRINKAGE = 3.0  # the diagonal grows by this much of itself when there is one token for each column
PIECE_ROWS = 2048  # of a matrix, which one thread rounds
MOMENT_COLUMNS = 256
BLOCK_COLUMNS = 64  # take up the errors of all earlier blocks in one matmul
SEARCH_VALUES = 1 << 15  # are searched at a time, so that they stay in the cache
TRIALS = (0.92, 0.96, 1.0, 1.04, 1.08)  # where a group's largest weight lands, relative to the end level


class Levels:
    """Rounds to the nearest of 16 ascending whole numbers. A table serves, since the midpoints are whole halves."""

    def __init__(self, levels: tuple[int, ...]) -> None:
        self.low, self.high = levels[0], levels[-1]
        numbers, halves = np.array(levels, np.float32), np.arange(2 * self.low, 2 * self.high + 1) / 2 + 0.25
        codes = np.abs(halves[:, None] - numbers).argmin(1)
        self.values, self.numbers = (codes - 8).astype(np.int8), numbers[codes]

    def places(self, x: Floats) -> NDArray[np.intp]:
        """Returns where `values` and `numbers` have the nearest level of each x."""
        halves: Floats = np.minimum(np.maximum(x, self.low), self.high) * 2 - 2 * self.low
        return halves.astype(np.intp)


def second_moments(x: Tensor, run: Map = map) -> Tensor:
    """Returns x.T @ x for x [tokens, inputs]. Only one triangle is multiplied."""
    out = x.new_empty(x.shape[1], x.shape[1])

    def fill(first: int) -> None:
        own = slice(first, first + MOMENT_COLUMNS)
        out[own, first:] = strip = x[:, own].T @ x[:, first:]
        out[first:, own] = strip.T

    list(run(fill, range(0, len(out), MOMENT_COLUMNS)))
    return out


def quantize_calibrated(weight: Tensor, moments: Tensor, tokens: int, group: int, run: Map = map) -> Quantized:
    """Quantizes weight [outputs, inputs] for inputs that had these second moments over so many tokens."""
    table = IQ4_LEVELS if group == UNEVEN_GROUP else ()
    order = moments.diagonal().argsort(descending=True, stable=True)
    feedback, importance = _factor(moments, order, tokens)
    work = partial(_round_rows, Levels(table or EVEN_LEVELS), group, order, feedback, importance)
    values, scales = zip(*run(work, weight.tensor_split(-(-len(weight) // PIECE_ROWS))), strict=True)
    return Quantized(torch.cat(values), torch.cat(scales), 4, group, levels=table)


def _factor(moments: Tensor, order: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns how much of each earlier column's error a column takes up, in `order`, and each column's importance.

    Few tokens leave most directions unseen, and errors would be pushed into those. So the fewer there are for each
    column, the less the correlations are trusted.
    """
    backwards = order.flip(0)
    damped = moments[backwards][:, backwards].div_(moments.diagonal().mean().clamp(min=1e-30))
    damped.diagonal().mul_(1 + SHRINKAGE * len(order) / tokens).add_(DAMPING)
    lower = torch.linalg.cholesky(damped)
    pivots = lower.diagonal().clone()
    importance = torch.empty_like(pivots).index_copy_(0, backwards, pivots.square())
    return lower.div_(pivots).flip(0, 1).T.contiguous(), importance


def _round_rows(
    levels: Levels, group: int, order: Tensor, feedback: Tensor, importance: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the values and scales of some rows. Each column is held as a row here, so that it is contiguous."""
    weight, padding = weight.float(), (0, -weight.shape[1] % group)
    groups, weights = pad(weight, padding).view(len(weight), -1, group), pad(importance, padding).view(-1, group)
    parts = groups.split(max(1, SEARCH_VALUES // weights.numel()))
    scales = torch.cat([_search_scales(part, weights, levels) for part in parts]).half()
    steps, group_of = scales.float().T.contiguous().numpy(), (order // group).tolist()
    factors = np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)
    errors = weight.T[order].contiguous()  # a column's weights, less their rounded values once it has had its turn
    values, each_error, shares = np.empty(errors.shape, np.int8), errors.numpy(), feedback.numpy()
    for first in range(0, len(order), BLOCK_COLUMNS):
        block = slice(first, first + BLOCK_COLUMNS)
        targets = torch.addmm(errors[block], feedback[block, :first], errors[:first]).numpy()
        for column, target in enumerate(targets, first):
            target += np.einsum("c,cr->r", shares[column, first:column], each_error[first:column])
            places = levels.places(target * factors[group_of[column]])
            values[column] = levels.values[places]
            each_error[column] -= levels.numbers[places] * steps[group_of[column]]
    return torch.from_numpy(values)[order.argsort()].T.contiguous(), scales


def _search_scales(groups: Tensor, weights: Tensor, levels: Levels) -> Tensor:
    """Tries several roundings of groups [rows, groups, columns], and gives the weighted least-squares scales."""
    peak = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    unit, weighted = (groups / peak).nan_to_num_(0).numpy(), groups * weights
    best, most = torch.zeros(groups.shape[:2]), torch.zeros(groups.shape[:2])
    for end in (trial * level for level in (levels.low, levels.high) for trial in TRIALS):
        rounded = torch.from_numpy(levels.numbers[levels.places(unit * end)])
        cross = (rounded * weighted).sum(2)
        scale = cross / rounded.square_().mul_(weights).sum(2)
        better = (gain := scale * cross) > most
        best, most = torch.where(better, scale, best), torch.where(better, gain, most)
    return best
