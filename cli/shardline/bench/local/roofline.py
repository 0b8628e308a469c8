"""The least time that steps could take on a machine, by the bytes that they read and by their arithmetic."""

from collections.abc import Sequence

from shardline_kernels.ceilings import Ceilings
from shardline_kernels.ops import Batch
from shardline_workers.spec import Weights
from shardline_workers.weights.schemes import INT8, Precision


class Roofline:
    """`weight_bytes` is what all the ranks hold."""

    def __init__(self, weights: Weights, weight_bytes: int, ceilings: Ceilings) -> None:
        model, scheme, on_cpu = weights.architecture, weights.scheme, weights.device == "cpu"
        self._bandwidth = ceilings.bytes_per_second
        self._kv_bytes = weights.kv_bytes_per_token

        head_weights = model.vocab_size * model.hidden
        float_bytes = 4 if weights.dtype == "float32" else 2
        self._head_bytes = head_weights * (scheme.vocabulary.bytes_per_weight if scheme.vocabulary else float_bytes)
        self._layer_bytes = weight_bytes - self._head_bytes * (1 if model.tied_embeddings else 2)

        def rate(precision: Precision | None) -> float:
            return ceilings.ops_per_second[f"int{precision.bits}" if precision and on_cpu else weights.dtype]

        wider = sum(scheme.wider.values())
        narrower = model.layers * model.layer_weights - wider
        self._token_seconds = 2 * narrower / rate(scheme.layers) + 2 * wider / rate(INT8)
        self._logits_seconds = 2 * head_weights / rate(scheme.vocabulary)
        attention_rate = ceilings.ops_per_second["float32" if on_cpu else weights.dtype]
        self._pair_seconds = 4 * model.layers * model.heads * model.head_dim / attention_rate

    def memory_seconds(self, batches: Sequence[Batch]) -> float:
        """A step reads the layers once, the head if it needs logits, and each of its sequences' KV."""
        read = 0.0
        for batch in batches:
            context = int((batch.positions[batch.starts[1:] - 1] + 1).sum())
            read += self._layer_bytes + self._head_bytes * bool(len(batch.logit_rows)) + self._kv_bytes * context
        return read / self._bandwidth

    def arithmetic_seconds(self, batches: Sequence[Batch]) -> float:
        """A token goes through every layer's matrices, and attends to itself and each position before it."""
        return sum(
            len(batch.tokens) * self._token_seconds
            + len(batch.logit_rows) * self._logits_seconds
            + int((batch.positions + 1).sum()) * self._pair_seconds
            for batch in batches
        )
