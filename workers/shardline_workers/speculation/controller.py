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

    def lengths(self, chances: Sequence[Sequence[float]], most: int, drafting_seconds: float = 0.0) -> Lengths:
        """Takes up to `most` draft tokens, the likeliest first. Each sequence's chances must not rise."""
        sequences = len(chances)
        ranked = sorted(((chance, index) for index, own in enumerate(chances) for chance in own), reverse=True)[:most]
        fixed = 1 + drafting_seconds / self.plain_seconds if drafting_seconds else 1.0
        tokens, gain, best = float(sequences), (1 if drafting_seconds else LEAST_GAIN) / fixed, 0
        hope = 1 if _bucket(sequences, 0) in self._costs else 0.5  # so that a cost is measured before it is believed
        for rows, (chance, _) in enumerate(ranked, 1):
            tokens += chance
            time = 1 + rows * self._cost(sequences, rows) * hope
            if sequences > 1 and time > SLOWDOWN and len({index for _, index in ranked[:rows]}) < sequences:
                break
            if (speed := tokens / sequences / (time + fixed - 1)) > gain:
                gain, best = speed, rows
        counts = [0] * sequences
        for _, index in ranked[:best]:
            counts[index] += 1
        return Lengths(counts, gain if best else 1 / fixed)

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


def _bucket(sequences: int, draft_rows: int) -> tuple[int, int]:
    return sequences.bit_length(), draft_rows.bit_length()
