"""Turns the rows of a step into each sequence's embedding or score, on the host.

A sequence's rows are summed one after another, and its vector then goes through the stages alone, with no BLAS. So the
result has the same bits in any batch, and however the sequence was cut into chunks.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
from torch import Tensor

from shardline_core.messages import Output, Pool
from shardline_kernels.ops import Batch
from shardline_kernels.sampling import Row, Sampler
from shardline_workers.engine.scheduler import Chunk
from shardline_workers.engine.sequence import Sequence
from shardline_workers.models.specs import pooling as specs

NOT_FINITE = "the model's result for this text was not finite"
ACTIVATIONS: dict[str, Callable[[Row], Row]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: np.array([each * math.erfc(-each / math.sqrt(2)) / 2 for each in x.tolist()], np.float32),
}


class Pooler:
    """Says which rows a sequence needs, and pools them. `weights` has the tensors that came in the checkpoint."""

    def __init__(self, spec: specs.Pooler, weights: Mapping[str, Row]) -> None:
        self._spec, shapes = spec, {name: shape for stage in spec.stages for name, shape in stage.tensors.items()}
        stored = {each.name: np.frombuffer(each.data, np.float32).reshape(shapes[each.name]) for each in spec.stored}
        self._weights = {**weights, **stored}

    def first_row(self, pool: Pool, length: int) -> int:
        """Gives the first position whose hidden state a prompt of that length needs."""
        return length - 1 if self._spec.modes == ("lasttoken",) else min(pool.skip, length - 1)

    def rows(self, chunk: Chunk) -> range:
        """Gives the positions of a chunk whose hidden states are pooled."""
        first, sequence = chunk.first_logit, chunk.sequence
        return range(first, min(chunk.end, sequence.first_pooled + 1) if self._spec.modes == ("cls",) else chunk.end)

    def select(self, batch: Batch, chunks: list[Chunk]) -> Batch:
        """Leaves a batch only the logit rows that are pooled, so that no other goes through the last MLP."""
        if self._spec.modes != ("cls",):
            return batch
        starts = zip(batch.starts.tolist(), chunks, strict=False)
        rows = [start + position - chunk.start for start, chunk in starts for position in self.rows(chunk)]
        return batch._replace(logit_rows=np.array(rows, np.int32))

    def add(self, sequence: Sequence, first: int, rows: Row) -> None:
        """Takes the rows of the positions from `first` on into what a sequence has pooled."""
        pooled = sequence.pooled
        for mode in dict.fromkeys(self._spec.modes):
            if mode == "lasttoken":
                pooled[mode] = (rows[-1, self._spec.tokens] if self._spec.tokens else rows[-1]).copy()
            elif mode == "cls":
                pooled.setdefault(mode, rows[0].copy())
            else:
                terms = rows
                if mode == "weightedmean":
                    terms = rows * np.arange(first + 1, first + 1 + len(rows), dtype=np.float32)[:, None]
                terms = np.vstack([pooled[mode], terms]) if mode in pooled else terms
                pooled[mode] = (np.maximum if mode == "max" else np.add).reduce(terms)

    def finish(self, sequence: Sequence) -> Output:
        """Gives the output of a sequence whose rows have all been added."""
        spec, pool, first, end = self._spec, sequence.pool, sequence.first_pooled, sequence.prompt_length
        assert pool
        count = end - first
        divisors = {"mean": count, "mean_sqrt_len_tokens": count**0.5, "weightedmean": count * (first + end + 1) / 2}
        x: Row = np.concatenate([sequence.pooled[mode] / divisors.get(mode, 1) for mode in spec.modes])
        if spec.tokens:
            x = x[:1] - x[1:].sum()
        for stage in spec.stages:
            x = self._apply(stage, x)
        x = x[: pool.dimensions or None]
        if spec.normalize if pool.normalize is None else pool.normalize:
            x = _normalized(x)
        if not np.isfinite(x).all():
            return Output(sequence.id, finish="error", error=NOT_FINITE)
        x = ACTIVATIONS[spec.activation](x) if pool.activation else x
        return Output(sequence.id, finish="stop", vector=x[: spec.dimensions or None].astype("<f4").tobytes())

    def _apply(self, stage: specs.Stage, x: Row) -> Row:
        if isinstance(stage, specs.Normalize):
            return _normalized(x)
        weight, bias = self._weights[f"{stage.module}.weight"], self._weights.get(f"{stage.module}.bias", 0)
        if isinstance(stage, specs.LayerNorm):
            return np.asarray((x - x.mean()) / math.sqrt(x.var() + stage.eps) * weight + bias)
        out = ACTIVATIONS[stage.activation](np.einsum("oi,i->o", weight, x) + bias)
        if not stage.residual:
            return out
        return out + (x if len(x) == len(out) else np.einsum("oi,i->o", self._weights[f"{stage.module}.residual"], x))


class PooledStep:
    """Starts to bring a step's rows to the host. They are in the order of the chunks."""

    def __init__(self, pooler: Pooler, sampler: Sampler, chunks: list[Chunk], rows: Tensor, began: float) -> None:
        self.chunks, self.began = chunks, began
        self._pooler, self._wait = pooler, sampler.download(rows)

    def outputs(self) -> list[Output]:
        """Waits for the step, and returns an output for each chunk, which is empty unless it ends its sequence."""
        rows, row, outputs = self._wait(), 0, []
        with np.errstate(all="ignore"):
            for chunk in self.chunks:
                if own := self._pooler.rows(chunk):
                    self._pooler.add(chunk.sequence, own.start, rows[row : (row := row + len(own))])
                ended = chunk.end == chunk.sequence.prompt_length
                outputs.append(self._pooler.finish(chunk.sequence) if ended else Output(chunk.sequence.id))
        return outputs


def _normalized(x: Row) -> Row:
    return x / max(math.sqrt(np.square(x).sum()), 1e-12)
