"""Turns a step's logits into each sequence's output. It keeps no state: everything is read from the tokens."""

import math
import struct
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline_kernels.ops import Backend, Draw
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.sequence import Sequence
from shardline_workers.protocol import Logprobs, Output

Row = NDArray[np.float32]

NOT_FINITE = "the model's logits for this request were not finite"
NOTHING_LEFT = "min_tokens forbids the stop tokens, and no other token is left to choose"


def sample_step(backend: Backend, chunks: list[Chunk], logits: Tensor) -> list[Output]:
    """One output for each chunk. logits is [logit rows, vocabulary], in the chunks' order."""
    rows, totals = logits.numpy(), backend.log_sum_exp(logits)
    outputs = [Output(chunk.sequence.id) for chunk in chunks]
    drawing: list[tuple[Sequence, Output, int]] = []
    end_row = 0
    for (sequence, _, end, first_logit), output in zip(chunks, outputs, strict=True):
        first_row, end_row = end_row, end_row + end - first_logit
        if (
            not all(map(math.isfinite, totals[first_row:end_row]))
            or rows[first_row:end_row].min(initial=0) == -math.inf
        ):
            output.finish, output.error = "error", NOT_FINITE
            continue
        for row, token in zip(range(first_row, end_row), sequence.tokens[first_logit + 1 : end + 1], strict=False):
            output.prompt_logprobs.append(_logprobs(rows[row], totals[row], token, sequence.sampling.logprobs or 0))
        if end < len(sequence.tokens):
            continue
        if sequence.sampling.max_tokens == 0:
            output.finish = "length"
        else:
            drawing.append((sequence, output, end_row - 1))
    if not drawing:
        return outputs

    adjusted = rows[[row for _, _, row in drawing]]
    for (sequence, _, _), adjusted_row in zip(drawing, adjusted, strict=True):
        _adjust(adjusted_row, sequence)
    tokens = backend.sample(torch.from_numpy(adjusted), [_draw(sequence) for sequence, _, _ in drawing])
    for (sequence, output, row), token in zip(drawing, tokens, strict=True):
        _accept(sequence, output, token, rows[row], totals[row])
    return outputs


def _accept(sequence: Sequence, output: Output, token: int, row: Row, total: float) -> None:
    sampling = sequence.sampling
    if token < 0:
        output.finish, output.error = "error", NOTHING_LEFT if sequence.generated < sampling.min_tokens else NOT_FINITE
        return
    output.tokens.append(token)
    if sampling.logprobs is not None:
        output.logprobs.append(_logprobs(row, total, token, sampling.logprobs))
    if token in sampling.stop_tokens:
        output.finish = "stop"
    elif sequence.generated + 1 >= sampling.max_tokens:
        output.finish = "length"


def _draw(sequence: Sequence) -> Draw:
    sampling = sequence.sampling
    key = blake2b(struct.pack("<3Q", sampling.seed, sampling.choice, len(sequence.tokens)), digest_size=8).digest()
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, int.from_bytes(key, "little"))


def _adjust(row: Row, sequence: Sequence) -> None:
    """Applies the bias, then the penalties. Only the repetition penalty counts the prompt, as in vLLM."""
    sampling = sequence.sampling
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias, strict=True)
        row[list(tokens)] += np.array(biases, dtype=np.float32)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = np.array(sequence.tokens)
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        said, counts = np.unique(np.array(sequence.tokens[sequence.prompt_length :]), return_counts=True)
        row[said] -= counts * sampling.frequency_penalty + sampling.presence_penalty
    if sequence.generated < sampling.min_tokens:
        row[list(sampling.stop_tokens)] = -math.inf


def _logprobs(row: Row, total: float, token: int, count: int) -> Logprobs:
    top = []
    if count:
        likeliest = torch.from_numpy(row).topk(min(count, len(row))).indices.tolist()
        top = [
            (other, float(row[other]) - total) for other in sorted(likeliest, key=lambda other: (-row[other], other))
        ]
    return Logprobs(float(row[token]) - total, top)
