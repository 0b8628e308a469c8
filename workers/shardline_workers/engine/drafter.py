"""Says what the speculator needs of a model that drafts, and draws that model's tokens."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from shardline_kernels.sampling import Choice, Query, Sampler, placeholder
from shardline_workers.engine.sequence import Sequence
from shardline_workers.speculation.acceptance import Guess, Kind

# The least probability that the model gives its token in each kind, and the prior chance that it is right.
CONFIDENCE = {0.0: 0.3, 0.15: 0.45, 0.3: 0.55, 0.5: 0.7, 0.7: 0.8, 0.9: 0.9, 0.98: 0.97}
_LEVELS, _PRIORS = list(CONFIDENCE), list(CONFIDENCE.values())

Drawn = dict[Sequence, tuple[int, Kind]]


class Drafter(Protocol):
    """Drafts a token at a time. It catches up with a sequence only when drafts are wanted.

    It draws with the sequence's own noise, so where the two models are close they draw the same token at any
    temperature.
    """

    size: float  # the weights that one of its steps reads, as a share of the served model's

    def room(self, sequence: Sequence) -> int:
        """Returns the most tokens that it can draft for a sequence now."""

    def lag(self, sequence: Sequence) -> int:
        """Counts the tokens that it would have to read before it could draft for a sequence."""

    def step(self, guesses: Mapping[Sequence, Guess]) -> tuple[Drawn, int]:
        """Runs one step, and draws the token after each guess, which is empty or is what its last steps drew.

        Returns the tokens of the sequences that it has caught up with, and the number of tokens that it has run.
        """

    def end(self, sequence: Sequence) -> None:
        """Frees what it holds for a sequence."""

    def flush(self) -> None:
        """Forgets the prefixes that it has read."""


def draw(sampler: Sampler, logits: Tensor, choices: Mapping[Sequence, Choice], vocab_size: int) -> Drawn:
    """Samples each sequence's choice, and leaves out a token that the served model could not take."""
    if not choices:
        return {}
    queries = [Query(choice.row, placeholder(index), 0) for index, choice in enumerate(choices.values())]
    sampled = sampler(logits, list(choices.values()), queries)()
    return {
        sequence: (token, _kind(sequence, scores.chosen))
        for sequence, token, scores in zip(choices, sampled.tokens, sampled.scores, strict=True)
        if 0 <= token < vocab_size and scores.chosen <= 0
    }


def _kind(sequence: Sequence, logprob: float) -> Kind:
    prior = _PRIORS[bisect_right(_LEVELS, math.exp(logprob)) - 1]
    return Kind("sampling model" if sequence.sampling.temperature else "greedy model", prior)
