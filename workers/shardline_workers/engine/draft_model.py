"""Guesses with a smaller model, which runs on the same ranks and has a KV cache and a scheduler of its own."""

from collections.abc import Mapping
from itertools import takewhile

from shardline_core.messages import Submit
from shardline_kernels.sampling import Choice
from shardline_workers.engine.batches import build_batch
from shardline_workers.engine.drafter import Drafter, Drawn, draw
from shardline_workers.engine.model_runner import ModelRunner
from shardline_workers.engine.sampler import choose, draw_spec
from shardline_workers.engine.scheduler import Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.speculation.acceptance import MAX_DRAFT, Guess


class DraftModel(Drafter):
    """Runs a *shadow* of each sequence that it drafts for."""

    def __init__(self, target: ReplicaSpec, spec: ReplicaSpec, runner: ModelRunner) -> None:
        self._spec, self._runner, self._sampler = spec, runner, runner.sampler()
        self._vocab_size = target.weights.architecture.vocab_size
        self.size = spec.weights.estimated_bytes / target.weights.estimated_bytes
        self._scheduler = Scheduler.of(spec)
        self._shadows: dict[Sequence, Sequence] = {}

    def room(self, sequence: Sequence) -> int:
        return MAX_DRAFT if len(sequence.tokens) + MAX_DRAFT <= self._spec.max_model_len else 0

    def lag(self, sequence: Sequence) -> int:
        if (shadow := self._shadows.get(sequence)) is None:
            shadow = self._shadows[sequence] = self._new_shadow(sequence)
            shadow.computed = self._scheduler.cached_tokens(shadow)
        return len(sequence.tokens) - min(shadow.computed, len(shadow.tokens))

    def step(self, guesses: Mapping[Sequence, Guess]) -> tuple[Drawn, int]:
        for each, guess in guesses.items():
            self._shadows[each].drafts.append(guess.tokens[-1]) if guess.tokens else self._follow(each)
        if not (chunks := self._scheduler.schedule()):
            return {}, 0
        logits = self._runner.forward(build_batch(chunks, {"": 0})._replace(draft=True))
        wanted = {self._shadows[sequence]: sequence for sequence in guesses}
        choices: dict[Sequence, Choice] = {}
        row = -1
        for shadow, _, end, first_logit, _ in chunks:
            row += end - first_logit
            sequence = wanted.get(shadow)
            if sequence and first_logit < end == len(sequence.tokens) + len(guesses[sequence].tokens):
                alike = logits.shape[1] == self._vocab_size and not sequence.adapter  # so its rules' tokens all exist
                choices[sequence] = (
                    choose(shadow, end, row, logits.shape[1]) if alike else Choice(row, draw_spec(shadow, end))
                )
        return draw(self._sampler, logits, choices, self._vocab_size), sum(chunk.end - chunk.start for chunk in chunks)

    def end(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._scheduler.remove(shadow.id)

    def flush(self) -> None:
        for pool in self._scheduler.pools:
            pool.flush()
            pool.take_changes()

    def _follow(self, sequence: Sequence) -> None:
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

    def _new_shadow(self, sequence: Sequence) -> Sequence:
        for pool in self._scheduler.pools:
            pool.take_changes()  # no router hears of them, and they would pile up
        tokens, (key, cache_salt), length = sequence.tokens.tolist(), sequence.scope, sequence.prompt_length
        request = Submit(sequence.id, tokens[:length], sequence.sampling, cache_salt, tokens[length:], key=key)
        shadow = Sequence(request, self._spec.version, self._spec.weights.architecture.short_tokens)
        shadow.owner, shadow.allowed, shadow.bad_words = sequence.owner, sequence.allowed, sequence.bad_words
        return shadow
