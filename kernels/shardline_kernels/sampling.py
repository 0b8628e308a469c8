"""Defines what a step asks of its logits (tokens and logprobs), and the sampler that computes them on the host."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Row = NDArray[np.float32]
Mask = NDArray[np.int32]  # [ceil(vocabulary / 32)]. Token i is allowed if bit i % 32 of word i // 32 is set
# For each byte of a mask, the most that its eight tokens' logits may be. A lookup has no branches to mispredict.
_CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, math.inf, -math.inf).astype(np.float32)


def placeholder(index: int) -> int:
    """Returns the id that stands for a step's `index`-th sampled token, while only the device knows that token."""
    return -1 - index


class SampleSpec(NamedTuple):
    """Says how to sample a token from a row of logits.

    Temperature 0 takes the first largest. Otherwise token i weighs w = exp((logit - largest) / temperature), and
    min_p, top_k and top_p, in that order, each drop the lightest tokens, keeping ties together. The rest race: the
    largest w / -log(1 - u) wins, where u = ((mix(mix(i + low) ^ high) >> 1) + 0.5) / 2^31, `low` and `high` are the
    key's halves and `mix` is MurmurHash3's 32-bit finalizer. A small change in the logits seldom changes the winner.
    """

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int

    @property
    def cuts(self) -> bool:
        """Says whether a draw may leave some tokens out."""
        return bool(self.temperature and (self.top_k or self.top_p < 1 or self.min_p))


class Penalties(NamedTuple):
    """A sequence's penalties and the tokens that they count. Only `repetition` counts the prompt, as in vLLM."""

    tokens: NDArray[np.int32]  # the sequence so far. The last may be a placeholder from the step before
    prompt_length: int
    repetition: float
    presence: float
    frequency: float


class Choice(NamedTuple):
    """Asks for a token from a row, after applying its bias, penalties, ban and mask, in that order."""

    row: int
    spec: SampleSpec
    bias: Sequence[tuple[int, float]] = ()  # each token at most once
    penalties: Penalties | None = None
    banned: Sequence[int] = ()
    allowed: Mask | None = None

    @property
    def adjusts(self) -> bool:
        return bool(self.bias or self.penalties or self.banned) or self.allowed is not None


class Query(NamedTuple):
    """Asks for the logprobs in a row: that of a token, and those of the `top` likeliest.

    They are the model's own, unless `processed`. The token is then a placeholder, and they are those of the
    distribution that its choice drew from, whose likeliest never include a token that could not be drawn. A greedy
    choice has no such distribution, so it gives its adjusted row at temperature 1, with nothing dropped.
    """

    row: int
    token: int  # may be a placeholder for one of this step's choices
    top: int
    processed: bool = False


class Scores(NamedTuple):
    """The logprobs that answer one query."""

    chosen: float
    top: list[tuple[int, float]]  # likeliest first, and then by token
    rank: int = 0  # one more than the tokens that are likelier than the chosen one; 0 if the query's `top` is 0


class Sampled(NamedTuple):
    """A step's results. The tokens and scores of a row that is not finite have no meaning."""

    finite: list[bool]  # for each row
    tokens: list[int]  # for each choice; -1 if it had nothing to choose
    scores: list[Scores]  # for each query


class Sampler(Protocol):
    """Turns a step's logits into tokens and logprobs."""

    overlaps: bool  # whether it returns before the step has run, and so whether placeholders may be used

    def __call__(self, logits: Tensor, choices: Sequence[Choice], queries: Sequence[Query]) -> Callable[[], Sampled]:
        """Samples from float32 logits [rows, vocabulary]. Calling the result waits for the step, at any later time."""

    def download(self, rows: Tensor) -> Callable[[], Row]:
        """Brings a step's result to the host as float32, to be pooled. Calling the result waits for the step."""


class RowKernels(Protocol):
    """The kernels that a back end lends to the host sampler."""

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> list[int]:
        """Samples each row of float32 [rows, vocabulary], giving -1 where a row has NaN or +inf, or only -inf."""

    def log_sum_exp(self, logits: Tensor) -> list[float]:
        """Returns each row's logsumexp, which is not finite where the row has NaN or +inf."""


class HostSampler:
    """Adjusts logits in NumPy, and has its results before it returns."""

    overlaps = False

    def __init__(self, kernels: RowKernels) -> None:
        self._kernels = kernels

    def __call__(self, logits: Tensor, choices: Sequence[Choice], queries: Sequence[Query]) -> Callable[[], Sampled]:
        rows, log_sums = logits.cpu().numpy(), self._kernels.log_sum_exp(logits) if queries else []
        finite = (np.isfinite(rows.min(axis=1)) & np.isfinite(rows.max(axis=1))).tolist()
        tokens = []
        if choices:
            picked = [choice.row for choice in choices]
            as_they_are = picked == list(range(len(rows))) and not any(choice.adjusts for choice in choices)
            adjusted = rows if as_they_are else rows[picked]
            for choice, row in zip(choices, adjusted, strict=True):
                _adjust(row, choice)
            tokens = self._kernels.sample(torch.from_numpy(adjusted), [choice.spec for choice in choices])
        scores = [
            _score_draw(adjusted[index := placeholder(token)], choices[index].spec, tokens[index], top)
            if processed
            else _score(rows[row], log_sums[row], token if token >= 0 else tokens[placeholder(token)], top)
            for row, token, top, processed in queries
        ]
        return lambda: Sampled(finite, tokens, scores)

    def download(self, rows: Tensor) -> Callable[[], Row]:
        return rows.cpu().numpy


@lru_cache(maxsize=64)
def _bias_arrays(bias: tuple[tuple[int, float], ...]) -> tuple[NDArray[np.intp], Row]:
    tokens, biases = zip(*bias, strict=True)
    return np.array(tokens, np.intp), np.array(biases, np.float32)


def _adjust(row: Row, choice: Choice) -> None:
    if choice.bias:
        tokens, biases = _bias_arrays(tuple(choice.bias))
        row[tokens] += biases
    if choice.penalties:
        seen, prompt_length, repetition, presence, frequency = choice.penalties
        if repetition != 1:
            row[seen] = np.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
        if presence or frequency:
            generated, counts = np.unique(seen[prompt_length:], return_counts=True)
            row[generated] -= counts * frequency + presence
    if choice.banned:
        row[list(choice.banned)] = -math.inf
    if choice.allowed is not None:
        np.minimum(row, _CEILINGS.take(choice.allowed.view(np.uint8), axis=0).ravel()[: len(row)], out=row)


def _score_draw(row: Row, spec: SampleSpec, token: int, count: int) -> Scores:
    """Scores a token in the distribution that `spec` makes of an adjusted row, in float64."""
    if token < 0:
        return Scores(math.nan, [])
    scaled = (row.astype(np.float64) - row.max()) / (spec.temperature or 1)
    if spec.cuts:
        ordered = np.sort(scaled[scaled >= math.log(spec.min_p)] if spec.min_p else scaled)[::-1]
        ordered = ordered[ordered >= ordered[min(spec.top_k, len(ordered)) - 1]]  # with a top_k of 0, the last
        mass = np.exp(ordered).cumsum()
        least = ordered[mass.searchsorted(spec.top_p * mass[-1]) if spec.top_p < 1 else -1]
        scaled[scaled < min(least, scaled[token])] = -math.inf  # the kernel rounds otherwise, and did keep the token
    scores = _score(scaled, math.log(np.exp(scaled).sum()), token, count)
    return scores._replace(top=[each for each in scores.top if each[1] > -math.inf])


def _score(row: NDArray[np.floating], log_sum: float, token: int, count: int) -> Scores:
    likeliest = torch.from_numpy(row).topk(min(count, len(row))).indices.tolist() if count else []
    top = [(other, float(row[other]) - log_sum) for other in sorted(likeliest, key=lambda other: (-row[other], other))]
    return Scores(float(row[token]) - log_sum, top, count and 1 + int(np.count_nonzero(row > row[token])))
