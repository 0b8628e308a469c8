"""Learns how likely each kind of draft token is to be accepted."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

MAX_DRAFT = 15  # with the token before them, that is 16 rows
MEMORY = 64  # about how many of a kind's last tokens its chance goes by
PRIOR_WEIGHT = 4  # the number of tokens that a kind's prior counts as


class Kind(NamedTuple):
    """Groups the draft tokens that have the same evidence for them, such as a match of three tokens in the prompt."""

    source: str
    prior: float  # the chance that it is given before any has been seen


class Guess(NamedTuple):
    """Holds the tokens that may come next in a sequence, and the kind of each."""

    tokens: Sequence[int] = ()
    kinds: Sequence[Kind] = ()


class Acceptance:
    """Keeps a moving average of each kind's hits. A guess teaches it something even if no step has checked it."""

    def __init__(self) -> None:
        self._seen: dict[Kind, tuple[float, int]] = {}  # its chance, and how many tokens that rests on

    def chance(self, kind: Kind) -> float:
        return self._seen[kind][0] if kind in self._seen else kind.prior

    def chances(self, guess: Guess) -> list[float]:
        """Returns, for each token of a guess, the chance that it and all before it are right."""
        return list(accumulate(map(self.chance, guess.kinds), mul))

    def observe(self, guess: Guess, tokens: Sequence[int]) -> None:
        """Compares a guess with the tokens that came, up to its first mistake."""
        for guessed, kind, token in zip(guess.tokens, guess.kinds, tokens, strict=False):
            chance, count = self._seen.get(kind, (kind.prior, PRIOR_WEIGHT))
            self._seen[kind] = chance + ((guessed == token) - chance) / (count + 1), min(count + 1, MEMORY)
            if guessed != token:
                break
