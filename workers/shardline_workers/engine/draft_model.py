"""Guesses with a smaller model, which runs on the same ranks and has a KV cache and a scheduler of its own."""

import math
from bisect import bisect_right
from itertools import takewhile

from shardline_core.messages import Submit
from shardline_kernels.sampling import Choice, Query, placeholder
from shardline_workers.engine.batches import build_batch
from shardline_workers.engine.model_runner import ModelRunner
from shardline_workers.engine.sampler import choose, draw_spec
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.speculation.acceptance import MAX_DRAFT, Kind

# The least probability that the draft model gives its token in each kind, and the prior chance that it is right.
CONFIDENCE = {0.0: 0.3, 0.15: 0.45, 0.3: 0.55, 0.5: 0.7, 0.7: 0.8, 0.9: 0.9, 0.98: 0.97}
_LEVELS, _PRIORS = list(CONFIDENCE), list(CONFIDENCE.values())


class DraftModel:
    """Runs a *shadow* of each sequence that it drafts for, which catches up with it only when drafts are wanted.

    A shadow draws with its sequence's own noise, so where the two models are close they draw the same token at any
    temperature.
    """

    def __init__(self, target: ReplicaSpec, spec: ReplicaSpec, runner: ModelRunner) -> None:
        self._spec, self._runner, self._sampler = spec, runner, runner.sampler()
        self._vocab_size = target.weights.architecture.vocab_size
        self._scheduler = Scheduler.of(spec)
        self._shadows: dict[Sequence, Sequence] = {}

    def fits(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) + MAX_DRAFT <= self._spec.max_model_len

    def lag(self, sequence: Sequence) -> int:
        """Counts the tokens that it would have to read before it could draft for a sequence."""
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = self._new_shadow(sequence)
            shadow.computed = self._scheduler.cached_tokens(shadow)
        return len(sequence.tokens) - min(shadow.computed, len(shadow.tokens))

    def follow(self, sequence: Sequence) -> None:
        """Gives a sequence's shadow the tokens that have come since, in place of the drafts that it had run."""
        shadow = self._shadows[sequence]
        if not self._scheduler.holds(shadow):
            shadow.computed = 0
            self._scheduler.add(shadow)
        if new := sequence.tokens[len(shadow.tokens) :]:
            right = takewhile(lambda pair: pair[0] == pair[1], zip(shadow.drafts, new[:-1], strict=False))
            shadow.keep_drafts(len(list(right)))
            self._scheduler.accept(shadow, new.tolist())
            shadow.next_logit = len(shadow.tokens) - 1

    def extend(self, sequence: Sequence, token: int) -> None:
        """Has the next step run a token that the last one drew."""
        self._shadows[sequence].drafts.append(token)

    def step(self, positions: dict[Sequence, int]) -> tuple[dict[Sequence, tuple[int, Kind]], int]:
        """Runs one step, and draws each sequence's token for its position if its shadow has got that far.

        Returns those tokens with their kinds, and the number of tokens that the step has run.
        """
        if not (chunks := self._scheduler.schedule()):
            return {}, 0
        logits = self._runner.forward(build_batch(chunks, {"": 0})._replace(draft=True))
        wanted = {self._shadows[sequence]: sequence for sequence in positions}
        drawing: list[Sequence] = []
        choices: list[Choice] = []
        row = -1
        for shadow, _, end, first_logit, _ in chunks:
            row += end - first_logit
            if (sequence := wanted.get(shadow)) and first_logit < end == positions[sequence]:
                alike = logits.shape[1] == self._vocab_size and not sequence.adapter  # so its rules' tokens all exist
                choices.append(
                    choose(shadow, end, row, logits.shape[1]) if alike else Choice(row, draw_spec(shadow, end))
                )
                drawing.append(sequence)
        queries = [Query(choice.row, placeholder(index), 0) for index, choice in enumerate(choices)]
        sampled = self._sampler(logits, choices, queries)() if choices else None
        drawn = {
            sequence: (token, _kind(sequence, scores.chosen))
            for sequence, token, scores in (
                zip(drawing, sampled.tokens, sampled.scores, strict=True) if sampled else ()
            )
            if 0 <= token < self._vocab_size and scores.chosen <= 0
        }
        return drawn, sum(chunk.end - chunk.start for chunk in chunks)

    def end(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._scheduler.remove(shadow.id)

    def flush(self) -> None:
        for pool in self._scheduler.pools:
            pool.flush()
            pool.take_changes()

    def _new_shadow(self, sequence: Sequence) -> Sequence:
        for pool in self._scheduler.pools:
            pool.take_changes()  # no router hears of them, and they would pile up
        tokens, (key, cache_salt), length = sequence.tokens.tolist(), sequence.scope, sequence.prompt_length
        request = Submit(sequence.id, tokens[:length], sequence.sampling, cache_salt, tokens[length:], key=key)
        shadow = Sequence(request, self._spec.version, self._spec.weights.architecture.short_tokens)
        shadow.owner, shadow.allowed, shadow.bad_words = sequence.owner, sequence.allowed, sequence.bad_words
        return shadow


def _kind(sequence: Sequence, logprob: float) -> Kind:
    prior = _PRIORS[bisect_right(_LEVELS, math.exp(logprob)) - 1]
    return Kind("sampling model" if sequence.sampling.temperature else "greedy model", prior)
