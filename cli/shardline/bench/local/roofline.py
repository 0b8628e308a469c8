"""Computes the least time that steps could take on a machine, from the bytes that they read and their arithmetic."""

from collections.abc import Sequence

from shardline.bench.reads import Reads
from shardline_kernels.ops import Batch
from shardline_kernels.peaks import Peaks
from shardline_workers.checkpoints.schemes import INT8, Precision
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.sharding import Shard


class Roofline:
    """Bounds a step's time by the machine's peaks, given the `weight_bytes` that all the ranks hold together."""

    def __init__(self, weights: Weights, weight_bytes: int, peaks: Peaks) -> None:
        model, scheme, on_cpu = Shard(weights.architecture), weights.scheme, weights.device == "cpu"
        self._bandwidth = peaks.bytes_per_second
        self._reads = Reads(weights, weight_bytes)

        def rate(precision: Precision | None) -> float:
            return peaks.ops_per_second[f"int{precision.bits}" if precision and on_cpu else weights.dtype]

        wider = sum(scheme.wider.values())
        narrower = model.layer_weights - wider
        active = model.active_layer_weights / model.layer_weights
        self._token_seconds = active * (2 * narrower / rate(scheme.layers) + 2 * wider / rate(INT8))
        self._logits_seconds = 2 * model.head_weights / rate(scheme.vocabulary)
        attention_rate = peaks.ops_per_second["float32" if on_cpu else weights.dtype]
        self._pair_seconds = model.attention_ops / attention_rate

    def memory_seconds(self, batches: Sequence[Batch]) -> float:
        """Returns the least time to read each step's layers, its KV cache and, if it needs logits, the LM head."""
        read, reads = 0.0, self._reads
        for batch in batches:
            lengths, new = batch.positions[batch.starts[1:] - 1] + 1, batch.starts[1:] - batch.starts[:-1]
            read += reads.layer_bytes(len(batch.tokens)) + reads.head_bytes * bool(len(batch.logit_rows))
            read += sum(map(reads.cache_bytes, lengths.tolist(), new.tolist()))
        return read / self._bandwidth

    def arithmetic_seconds(self, batches: Sequence[Batch]) -> float:
        """Returns the least time to compute the steps' matmuls and attention, counting only the active experts."""
        return sum(
            len(batch.tokens) * self._token_seconds
            + len(batch.logit_rows) * self._logits_seconds
            + sum(map(self._reads.positions, (batch.positions + 1).tolist())) * self._pair_seconds
            for batch in batches
        )
