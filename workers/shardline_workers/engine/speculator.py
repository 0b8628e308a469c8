"""Proposes draft tokens for the engine's sequences. A draft only saves steps: no answer depends on it."""

import time
from array import array
from collections.abc import Collection

from shardline_workers.engine.draft_model import DraftModel
from shardline_workers.engine.drafter import Drafter
from shardline_workers.engine.model_runner import ModelRunner
from shardline_workers.engine.mtp_drafter import MtpDrafter
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.speculation.acceptance import MAX_DRAFT, Acceptance, Guess
from shardline_workers.speculation.controller import DraftController, DraftingCosts
from shardline_workers.speculation.suffixes import LEAD_TOKENS, Histories, guess_from

ROW_COSTS = {"cpu": 0.2, "cuda": 0.02}  # what one more row adds to a step of one sequence, until it has been measured
UNLIKELY = 0.25  # a grammar's masks are not worked out for draft tokens with less chance than this
LIKELY = 0.85  # a guess from text that is this likely needs no draft model
OVERLAP_GAIN = 1.25  # drafts must promise this much for a GPU to wait for the host between two steps


class Speculator:
    """Keeps each sequence's `guess` up to date, and implements the scheduler's `Proposer`."""

    def __init__(self, spec: ReplicaSpec, runner: ModelRunner) -> None:
        self._acceptance = Acceptance()
        self._controller = DraftController(ROW_COSTS[spec.weights.device])
        self._histories = Histories()
        self._most = spec.logit_rows
        self._searching = True  # it is not while the batch is full
        self._model = _open_drafter(spec, runner)
        self._costs = DraftingCosts(self._model.size if self._model else 0, ROW_COSTS[spec.weights.device])
        self._drafted: dict[Sequence, Guess] = {}  # by the model, for the step that is running

    def advance(self, sequence: Sequence, tokens: list[int]) -> None:
        """Learns from the tokens that a sequence has just been given, and guesses what follows them."""
        self._acceptance.observe(sequence.guess, tokens)
        if drafted := self._drafted.pop(sequence, None):
            self._acceptance.observe(drafted, tokens)
        sequence.guess = Guess()
        if self._searching:
            history = self._histories.get((sequence.scope, sequence.adapter))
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
        if self._model:
            self._model.end(sequence)
            self._drafted.pop(sequence, None)
        if sequence.generated > 1:
            reply = sequence.tokens[max(sequence.prompt_length - LEAD_TOKENS, 0) :]
            self._histories.add((sequence.scope, sequence.adapter), reply)  # an adapter may have tokens of its own

    def forget(self) -> None:
        self._histories.clear()
        if self._model:
            self._model.flush()

    def wants_tokens(self, running: Collection[Sequence]) -> bool:
        """Says whether drafts promise enough to wait for a step in flight, going by the tokens before that step."""
        if not self._controller.is_open(len(running)):
            return False
        chances = [self._acceptance.chances(sequence.guess) for sequence in running]
        gain = self._controller.lengths(chances, self._most).gain
        if self._model:
            hoped = [[self._costs.chance**n for n in (1, 2, 3)]] * len(running)
            gain = max(gain, self._controller.lengths(hoped, self._most, 3 * self._costs.step).gain)
        return gain > OVERLAP_GAIN

    def propose(self, decoding: list[Sequence], most: int) -> list["array[int]"]:
        guesses = {each: each.guess for each in decoding}
        if not (self._model or any(each.tokens for each in guesses.values())):
            return []
        if not self._controller.is_open(len(decoding)):
            return []
        chances = {each: self._acceptance.chances(each.guess)[: each.draft_room] for each in decoding}
        if self._model:
            self._run_model(self._model, guesses, chances, most)
        counts = self._controller.lengths(list(chances.values()), most).counts
        return [array("i", each.tokens[:count]) for each, count in zip(guesses.values(), counts, strict=True)]

    def _run_model(
        self, model: Drafter, guesses: dict[Sequence, Guess], chances: dict[Sequence, list[float]], most: int
    ) -> None:
        """Replaces unlikely guesses by the draft model's, a token at a time, for as long as one more should pay."""
        costs, plain, spent = self._costs, self._controller.plain_seconds, 0.0
        costs.forget()
        going = {each: Guess([], []) for each in guesses if self._needs_model(model, each, chances[each])}
        while going:
            own = {each: self._acceptance.chances(guess) for each, guess in going.items()}
            hoped = chances | {each: [*known, (known or [1.0])[-1] * costs.chance] for each, known in own.items()}
            now = self._controller.lengths(list(chances.values()), most, spent).gain
            if self._controller.lengths(list(hoped.values()), most, spent + costs.step).gain <= now:
                return
            began = time.perf_counter()
            drawn, tokens = model.step(going)
            spent += costs.step
            for sequence, (token, kind) in drawn.items():
                guess = Guess([*going[sequence].tokens, token], [*going[sequence].kinds, kind])
                guesses[sequence] = going[sequence] = self._drafted[sequence] = guess
                chances[sequence] = self._acceptance.chances(guess)
                costs.see_chance(self._acceptance.chance(kind))
            if not costs.see_step(len(going), tokens, (time.perf_counter() - began) / plain):
                return  # it has been catching up with a prompt, and the streams have waited long enough
            rooms = {each: min(each.draft_room, model.room(each), MAX_DRAFT) for each in drawn}
            going = {each: going[each] for each in drawn if len(going[each].tokens) < rooms[each]}

    def _needs_model(self, model: Drafter, sequence: Sequence, chances: list[float]) -> bool:
        """Says whether the model should draft for a sequence. Under a grammar, its drafts would have no masks."""
        if sequence.grammar_state or not sequence.draft_room or (chances and chances[0] >= LIKELY):
            return False
        if not model.room(sequence):
            model.end(sequence)
            return False
        return self._costs.repays(model.lag(sequence), sequence.generated, sequence.draft_room)

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        """Takes the time of a step."""
        if all(chunk.first_logit == chunk.start >= chunk.sequence.prompt_length for chunk in chunks):
            self._controller.observe(len(chunks), sum(chunk.end - chunk.start - 1 for chunk in chunks), seconds)
            self._searching = not self._controller.is_full(len(chunks))
        else:
            self._searching = self._searching or len(chunks) == 1


def _open_drafter(spec: ReplicaSpec, runner: ModelRunner) -> Drafter | None:
    if spec.draft:
        return DraftModel(spec, spec.draft, runner)
    return MtpDrafter(spec, runner) if spec.weights.architecture.mtp_layers else None
