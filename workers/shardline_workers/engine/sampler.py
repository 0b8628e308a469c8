"""Turns a step's logits into each sequence's output. It keeps no state, and reads all it needs from the tokens."""

import struct
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_core.messages import Logprobs, Output
from shardline_kernels.sampling import Choice, Penalties, Query, Sampled, Sampler, SampleSpec, placeholder
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.token_rules import token_mask

NOT_FINITE = "the model's logits for this request were not finite"
NOTHING_LEFT = "min_tokens, bad_words, allowed_token_ids and the grammar leave no token to choose"


class ResultIndex(NamedTuple):
    """Says where one chunk's results are among those of the whole step."""

    rows: slice
    prompt_queries: slice  # the query for the sampled token follows these
    choice: int | None


class SampledStep:
    """Starts to sample a step's logits, which are [logit rows, vocabulary] in the order of the chunks."""

    def __init__(self, sampler: Sampler, chunks: list[Chunk], logits: Tensor, began: float) -> None:
        self.chunks, self.began = chunks, began
        self._indexes: list[ResultIndex] = []
        choices: list[Choice] = []
        queries: list[Query] = []
        end_row = 0
        for chunk in chunks:
            sequence, _, end, first_logit, _ = chunk
            top, first_query = sequence.sampling.logprobs, len(queries)
            first_row, end_row = end_row, end_row + end - first_logit
            scored = sequence.tokens[first_logit + 1 : end + 1]
            queries += [Query(row, token, top or 0) for row, token in enumerate(scored, first_row)]
            choice = len(choices) if end == sequence.length and sequence.sampling.max_tokens else None
            if choice is not None and sequence.awaits_mask:
                choice = None
                sequence.rewind()
            self._indexes.append(ResultIndex(slice(first_row, end_row), slice(first_query, len(queries)), choice))
            if choice is not None:
                choices.append(_choice(chunk, end_row - 1, logits.shape[1]))
                sequence.placeholders.append(placeholder(choice))
                if top is not None:
                    queries.append(Query(end_row - 1, placeholder(choice), top))
        self._wait = sampler(logits, choices, queries)

    def outputs(self) -> list[Output]:
        """Waits for the step, and returns an output for each chunk."""
        sampled = self._wait()
        return [_output(chunk, index, sampled) for chunk, index in zip(self.chunks, self._indexes, strict=True)]


def _choice(chunk: Chunk, row: int, width: int) -> Choice:
    """Describes how to sample a chunk's next token from a row of logits.

    The noise is keyed by the seed, the choice's index and the position, and there is no generator state. So a sequence
    draws the same token in any batch, and after a preemption or a failover.
    """
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    key = blake2b(struct.pack("<3Q", sampling.seed, sampling.choice, chunk.end), digest_size=8).digest()
    draw = SampleSpec(
        sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, int.from_bytes(key, "little")
    )
    penalties, strengths = None, (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
    if strengths != (1, 0, 0):
        penalties = Penalties(np.array(sequence.inputs(0, chunk.end)), sequence.prompt_length, *strengths)
    banned = sampling.stop_tokens if chunk.end - sequence.prompt_length < sampling.min_tokens else ()
    if words := sequence.bad_words:
        banned += tuple(words.banned(sequence.tokens[max(sequence.prompt_length, chunk.end - words.reach) : chunk.end]))
    allowed = None if sequence.allowed is None else token_mask(sequence.allowed, width)
    if state := sequence.grammar_state:
        allowed = state.mask(width) if allowed is None else state.mask(width) & allowed
    return Choice(row, draw, sampling.logit_bias, penalties, banned, allowed)


def _output(chunk: Chunk, index: ResultIndex, sampled: Sampled) -> Output:
    """Collects one chunk's token and logprobs, and decides whether its sequence has finished."""
    sequence, sampling = chunk.sequence, chunk.sequence.sampling
    if not all(sampled.finite[index.rows]):
        return Output(sequence.id, finish="error", error=NOT_FINITE)
    output = Output(sequence.id, prompt_logprobs=[Logprobs(*each) for each in sampled.scores[index.prompt_queries]])
    earlier = chunk.end - sequence.prompt_length  # tokens generated before this one
    if index.choice is None:
        output.finish = "length" if earlier == sampling.max_tokens == 0 else None
    elif (token := sampled.tokens[index.choice]) < 0:
        rules = sequence.grammar_state or sequence.bad_words or sequence.allowed
        output.stuck = bool(earlier < sampling.min_tokens or rules)
        output.finish, output.error = "error", NOTHING_LEFT if output.stuck else NOT_FINITE
    else:
        output.tokens.append(token)
        if sampling.logprobs is not None:
            output.logprobs.append(Logprobs(*sampled.scores[index.prompt_queries.stop]))
        if token in sampling.stop_tokens:
            output.finish = "stop"
        elif earlier + 1 >= sampling.max_tokens:
            output.finish = "length"
    return output
