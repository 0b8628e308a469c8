"""Picks the lengths of drafts that give the most tokens a second, from their chances and the measured cost of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

LEAST_GAIN = 1.03  # drafts that promise less are not worth the error in these estimates
FULL = 0.75  # a batch is full once a draft's row costs this share of what a sequence's own does
SLOWDOWN = 1.6  # the most that drafts may stretch a step which other streams wait for
PROBE_STEPS = 64  # how often a step goes without drafts, so that its plain time is measured again
LEARNING_ROWS = 24  # the draft rows over which a cost is averaged
# How far each step moves a cost back to the average, and that back to the prior, so that no slow spell lasts for ever.
FORGETTING, SLOW_FORGETTING = 0.004, 0.0005
MODEL_CHANCE = 0.7  # the prior chance that a draft model's token is right
SAVING = 0.3  # the share of a reply's steps that a draft model is hoped to save
SHORT_REPLY = 100  # tokens
FEW_TOKENS = 4  # a draft model reads so many in about the time of one


class Lengths(NamedTuple):
    """Holds the number of draft tokens for each sequence, and the speed that they promise beside a plain step's."""

    counts: list[int]
    gain: float


class DraftController:
    """Measures what a draft's row adds to a step, as a share of the same step's time without drafts.

    That share depends on the number of sequences, since a full batch already keeps the arithmetic busy, and on the
    number of draft rows, since the first few hide behind the reading of the weights. It is kept for each power of two
    of both, and falls back on an average over all numbers of rows. `row_cost` is the prior, for one sequence.
    """

    def __init__(self, row_cost: float) -> None:
        self._row_cost = row_cost
        self._costs: dict[tuple[int, int], tuple[float, int]] = {}  # each with the step at which it was measured
        self._steps = 0
        self._sequences = 0  # in the last plain step
        self._plain_step = 0
        self.plain_seconds = 0.0

    def is_open(self, sequences: int) -> bool:
        """Says whether a step of so many sequences may have drafts at all."""
        measured = self._is_like_the_plain_step(sequences) and self._steps - self._plain_step < PROBE_STEPS
        return measured and not self.is_full(sequences)

    def is_full(self, sequences: int) -> bool:
        return sequences > 1 and self._cost(sequences, 0) * sequences > FULL

    def lengths(self, chances: Sequence[Sequence[float]], most: int, drafting: float = 0.0) -> Lengths:
        """Takes up to `most` draft tokens, the likeliest first. Each sequence's chances must not rise.

        `drafting` is the time that a draft model takes to make them, as a share of a plain step's.
        """
        sequences = len(chances)
        ranked = sorted(((chance, index) for index, own in enumerate(chances) for chance in own), reverse=True)[:most]
        tokens, gain, best = float(sequences), LEAST_GAIN / (1 + drafting), 0
        hope = 1 if _bucket(sequences, 0) in self._costs else 0.5  # so that a cost is measured before it is believed
        for rows, (chance, _) in enumerate(ranked, 1):
            tokens += chance
            time = 1 + rows * self._cost(sequences, rows) * hope
            if sequences > 1 and time > SLOWDOWN and len({index for _, index in ranked[:rows]}) < sequences:
                break
            if (speed := tokens / sequences / (time + drafting)) > gain:
                gain, best = speed, rows
        counts = [0] * sequences
        for _, index in ranked[:best]:
            counts[index] += 1
        return Lengths(counts, gain if best else LEAST_GAIN / (1 + drafting))

    def observe(self, sequences: int, draft_rows: int, seconds: float) -> None:
        """Takes the time of a step that only decoded."""
        self._steps += 1
        alike = self._is_like_the_plain_step(sequences)
        if not draft_rows:
            recent = alike and self._steps - self._plain_step < PROBE_STEPS
            self.plain_seconds = min(seconds, (seconds + 3 * self.plain_seconds) / 4) if recent else seconds
            self._sequences, self._plain_step = sequences, self._steps
        elif alike:
            seen = min(max((seconds / self.plain_seconds - 1) / draft_rows, 0), 1 / sequences)
            for rows in (draft_rows, 0):
                weight = LEARNING_ROWS if _bucket(sequences, 0) in self._costs else draft_rows
                cost = self._cost(sequences, rows)
                cost += (seen - cost) * draft_rows / (draft_rows + weight)
                self._costs[_bucket(sequences, rows)] = cost, self._steps

    def _is_like_the_plain_step(self, sequences: int) -> bool:
        return abs(sequences - self._sequences) <= self._sequences // 8

    def _cost(self, sequences: int, draft_rows: int) -> float:
        """Returns what each of so many draft rows costs, or for 0, the average."""
        prior = self._cost(sequences, 0) if draft_rows else self._row_cost / (1 + self._row_cost * (sequences - 1))
        if not (known := self._costs.get(_bucket(sequences, draft_rows))):
            return prior
        rate = FORGETTING if draft_rows else SLOW_FORGETTING
        return prior + (known[0] - prior) * math.exp(rate * (known[1] - self._steps))


class DraftingCosts:
    """Measures a draft model. Its times are shares of a plain step's, and `size` is its share of the weights' bytes."""

    def __init__(self, size: float, row_cost: float) -> None:
        self._size = size
        self.step = size  # the time that one token of each sequence takes
        self.chance = MODEL_CHANCE  # that its next token is right, before it has been drawn
        self._prompt_token = size * row_cost

    def repays(self, lag: int, generated: int, room: int) -> bool:
        """Says whether it should read `lag` tokens first. A reply is taken to have as far to go as it has come."""
        return lag <= FEW_TOKENS or lag * self._prompt_token < SAVING * min(room, max(generated, SHORT_REPLY))

    def see_chance(self, chance: float) -> None:
        self.chance += (chance - self.chance) / 32

    def see_step(self, sequences: int, tokens: int, time: float) -> bool:
        """Takes the time of one of its steps, and returns whether that step was a decode."""
        if tokens > FEW_TOKENS * sequences:
            self._prompt_token += (time / tokens - self._prompt_token) / 2
            return False
        self.step += (min(time, 2 * self.step) - self.step) / 8
        return True

    def forget(self) -> None:
        """Moves a little toward the priors, so that a model that has once not paid is tried again."""
        self.step += (min(self._size, self.step) - self.step) * FORGETTING
        self.chance += (max(MODEL_CHANCE, self.chance) - self.chance) * FORGETTING


def _bucket(sequences: int, draft_rows: int) -> tuple[int, int]:
    return sequences.bit_length(), draft_rows.bit_length()
