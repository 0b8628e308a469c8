"""Proposes draft tokens for the engine's sequences. A draft only saves steps: no answer depends on it."""

from array import array
from collections.abc import Collection

from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.speculation.acceptance import Acceptance, Guess
from shardline_workers.speculation.controller import DraftController
from shardline_workers.speculation.suffixes import LEAD_TOKENS, Histories, guess_from

ROW_COSTS = {"cpu": 0.2, "cuda": 0.02}  # what one more row adds to a step of one sequence, until it has been measured
UNLIKELY = 0.25  # a grammar's masks are not worked out for draft tokens with less chance than this
OVERLAP_GAIN = 1.25  # drafts must promise this much for a GPU to wait for the host between two steps


class Speculator:
    """Keeps each sequence's `guess` up to date, and implements the scheduler's `Proposer`."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._acceptance = Acceptance()
        self._controller = DraftController(ROW_COSTS[spec.weights.device])
        self._histories = Histories()
        self._most = spec.logit_rows
        self._searching = True  # it is not while the batch is full

    def advance(self, sequence: Sequence, tokens: list[int]) -> None:
        """Learns from the tokens that a sequence has just been given, and guesses what follows them."""
        self._acceptance.observe(sequence.guess, tokens)
        sequence.guess = Guess()
        if self._searching:
            history = self._histories.get(sequence.scope)
            texts = {"prediction": sequence.prediction, "own": sequence.tokens, "history": history}
            sequence.guess = guess_from(texts, sequence.tokens)

    def worth_masking(self, sequence: Sequence) -> Guess | None:
        """Returns the part of a sequence's guess that its grammar should look through, or None if it should not."""
        if not self._searching:
            return None
        count = sum(chance >= UNLIKELY for chance in self._acceptance.chances(sequence.guess))
        return Guess(sequence.guess.tokens[:count], sequence.guess.kinds[:count])

    def end(self, sequence: Sequence) -> None:
        """Remembers a reply, whether it finished or was cancelled, as a stop string cancels it."""
        if sequence.generated > 1:
            self._histories.add(sequence.scope, sequence.tokens[max(sequence.prompt_length - LEAD_TOKENS, 0) :])

    def forget(self) -> None:
        self._histories.clear()

    def wants_tokens(self, running: Collection[Sequence]) -> bool:
        """Says whether drafts promise enough to wait for a step in flight, going by the tokens before that step."""
        if not self._controller.is_open(len(running)):
            return False
        chances = [self._acceptance.chances(sequence.guess) for sequence in running]
        return self._controller.lengths(chances, self._most).gain > OVERLAP_GAIN

    def propose(self, decoding: list[Sequence], most: int) -> list["array[int]"]:
        chances = [self._acceptance.chances(each.guess)[: each.draft_room] for each in decoding]
        if not any(chances) or not self._controller.is_open(len(decoding)):
            return []
        counts = self._controller.lengths(chances, most).counts
        return [array("i", each.guess.tokens[:count]) for each, count in zip(decoding, counts, strict=True)]

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        """Takes the time of a step."""
        if all(chunk.first_logit == chunk.start >= chunk.sequence.prompt_length for chunk in chunks):
            self._controller.observe(len(chunks), sum(chunk.end - chunk.start - 1 for chunk in chunks), seconds)
            self._searching = not self._controller.is_full(len(chunks))
        else:
            self._searching = self._searching or len(chunks) == 1
