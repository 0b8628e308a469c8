"""Turns a step's logits into each sequence's output. It keeps no state, and reads all it needs from the tokens."""

import struct
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_core.messages import Logprobs, Output
from shardline_kernels.sampling import Choice, Penalties, Query, Sampled, Sampler, SampleSpec, placeholder
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.sequence import Sequence
from shardline_workers.engine.token_rules import token_mask

NOT_FINITE = "the model's logits for this request were not finite"
NOTHING_LEFT = "min_tokens, bad_words, allowed_token_ids and the grammar leave no token to choose"


class ResultIndex(NamedTuple):
    """Says where one chunk's results are among those of the whole step."""

    rows: slice
    prompt_queries: slice  # the queries for the sampled tokens follow these
    choices: range  # one for each of its last rows: none, one, or one more for each draft


class SampledStep:
    """Starts to sample a step's logits, which are [logit rows, vocabulary] in the order of the chunks."""

    def __init__(self, sampler: Sampler, chunks: list[Chunk], logits: Tensor, began: float) -> None:
        self.chunks, self.began = chunks, began
        self._indexes: list[ResultIndex] = []
        choices: list[Choice] = []
        queries: list[Query] = []
        end_row = 0
        for sequence, _, end, first_logit, _ in chunks:
            top, first_query = sequence.sampling.logprobs, len(queries)
            first_row, end_row = end_row, end_row + end - first_logit
            scored = sequence.tokens[first_logit + 1 : end + 1]
            queries += [Query(row, token, top or 0) for row, token in enumerate(scored, first_row)]
            draws = (
                1 + len(sequence.drafts) if first_logit < end == sequence.length and sequence.sampling.max_tokens else 0
            )
            if draws and sequence.awaits_mask:
                draws = 0
                sequence.rewind()
            own, processed = range(len(choices), len(choices) + draws), sequence.sampling.processed_logprobs
            self._indexes.append(ResultIndex(slice(first_row, end_row), slice(first_query, len(queries)), own))
            for back in range(draws - 1, -1, -1):
                if top is not None:
                    queries.append(Query(end_row - 1 - back, placeholder(len(choices)), top, processed))
                choices.append(choose(sequence, end - back, end_row - 1 - back, logits.shape[1]))
            if draws == 1:
                sequence.placeholders.append(placeholder(own.start))
        self._wait = sampler(logits, choices, queries)

    def outputs(self) -> list[Output]:
        """Waits for the step, and returns an output for each chunk."""
        sampled = self._wait()
        return [_output(chunk, index, sampled) for chunk, index in zip(self.chunks, self._indexes, strict=True)]


def draw_spec(sequence: Sequence, position: int) -> SampleSpec:
    """Describes the draw of the token at a position.

    The noise is keyed by the seed, the choice's index and the position, and there is no generator state. So a sequence
    draws the same token in any batch, with any drafts, and after a preemption or a failover.
    """
    sampling = sequence.sampling
    key = blake2b(struct.pack("<3Q", sampling.seed, sampling.choice, position), digest_size=8).digest()
    return SampleSpec(
        sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, int.from_bytes(key, "little")
    )


def choose(sequence: Sequence, position: int, row: int, width: int) -> Choice:
    """Describes how to sample the token at a position from a row of logits, if any drafts before it are right."""
    sampling = sequence.sampling
    penalties, strengths = None, (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    if strengths != (1, 0, 0):
        penalties = Penalties(np.array(sequence.inputs(0, position)), sequence.prompt_length, *strengths)
    banned = sampling.stop_tokens if position - sequence.prompt_length < sampling.min_tokens else ()
    if words := sequence.bad_words:
        banned += tuple(words.banned(sequence.inputs(max(sequence.prompt_length, position - words.reach), position)))
    allowed = None if sequence.allowed is None else token_mask(sequence.allowed, width)
    if state := sequence.grammar_state:
        mask = state.mask(width, position - len(sequence.tokens) if sequence.drafts else 0)
        allowed = mask if allowed is None else mask & allowed
    return Choice(row, draw_spec(sequence, position), sampling.logit_bias, penalties, banned, allowed)


def _output(chunk: Chunk, index: ResultIndex, sampled: Sampled) -> Output:
    """Collects one chunk's tokens and logprobs, and decides whether its sequence has finished.

    Each draw is the one that a step without drafts would have made, as long as the drafts before it equal their draws.
    """
    sequence, sampling, drafts = chunk.sequence, chunk.sequence.sampling, max(len(index.choices) - 1, 0)
    if not all(sampled.finite[index.rows.start : index.rows.stop - drafts]):
        return Output(sequence.id, finish="error", error=NOT_FINITE)
    output = Output(sequence.id, prompt_logprobs=[Logprobs(*each) for each in sampled.scores[index.prompt_queries]])
    earlier = chunk.end - drafts - sequence.prompt_length  # tokens generated before this step
    if not index.choices:
        output.finish = "length" if earlier == sampling.max_tokens == 0 else None
    for number, choice in enumerate(index.choices):
        if (token := sampled.tokens[choice]) < 0 or not sampled.finite[index.rows.stop - 1 - drafts + number]:
            if not number:  # a later one is met again in the next step, once the tokens before it are out
                rules = sequence.grammar_state or sequence.bad_words or sequence.allowed
                output.stuck = bool(earlier < sampling.min_tokens or rules)
                output.finish, output.error = "error", NOTHING_LEFT if output.stuck else NOT_FINITE
            break
        output.tokens.append(token)
        if sampling.logprobs is not None:
            output.logprobs.append(Logprobs(*sampled.scores[index.prompt_queries.stop + number]))
        if token in sampling.stop_tokens:
            output.finish = "stop"
        elif earlier + number + 1 >= sampling.max_tokens:
            output.finish = "length"
        right = number < drafts and token == sequence.drafts[number]
        output.accepted += right
        if output.finish or not right:
            break
    output.rejected = drafts - output.accepted
    return output
