"""Builds an encoder, such as BERT, from its layer specs, and defines its forward pass over the ops."""

from torch import Tensor

from shardline_kernels.ops import Ops
from shardline_workers.models.architecture import LayerSpec
from shardline_workers.models.axes import Axis
from shardline_workers.models.blocks.feed_forward import Mlp
from shardline_workers.models.blocks.mixers import build_mixer
from shardline_workers.models.layers import Layers
from shardline_workers.models.specs import feed_forward, pooling

POSITIONS, TOKEN_TYPES = range(2)  # the columns of a batch's `table_rows`


class LayerNorm:
    """Holds a LayerNorm's weights. A call adds x to the residual in place, and returns the normalized sum."""

    def __init__(self, module: str, spec: pooling.Encoder, layers: Layers) -> None:
        self._eps, self._weight = layers.shard.architecture.norm_eps, layers.vector(f"{module}.weight", layers.hidden)
        self._bias = layers.vector(f"{module}.bias", layers.hidden) if spec.norm_bias else None

    def __call__(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_layer_norm(
            x, residual, self._weight.weight, self._bias.weight if self._bias else None, self._eps
        )


class EncoderLayer:
    """Runs one layer, whose norms come either after its blocks, as in BERT, or before them, as in ModernBERT."""

    def __init__(self, prefix: str, spec: LayerSpec, encoder: pooling.Encoder, layers: Layers) -> None:
        def norm(name: str | None) -> LayerNorm | None:
            return LayerNorm(f"{prefix}.{name}", encoder, layers) if name else None

        norms, between = spec.norms, norm(spec.norms.after_mixer or spec.norms.before_feed_forward)
        assert spec.mixer and between and isinstance(spec.feed_forward, feed_forward.Mlp)
        self._layers, self._mixer = layers, build_mixer(prefix, spec.mixer, layers, ())
        self._mlp = Mlp(prefix, spec.feed_forward, layers)
        self._first, self._between, self._last = norm(norms.before_mixer), between, norm(norms.after_feed_forward)

    def __call__(self, ops: Ops, x: Tensor | None, residual: Tensor, select: bool) -> tuple[Tensor | None, Tensor]:
        """Takes and returns what is yet to be added to the residual, and the residual. `select` drops rows."""
        mixed = self._mixer(ops, self._first(ops, x, residual) if self._first else residual)
        if select:
            mixed, residual = ops.select(mixed), ops.select(residual)
        normed = self._between(ops, self._layers.all_reduce(ops, self._mixer.output(ops, mixed)), residual)
        x = self._layers.all_reduce(ops, self._mlp(ops, normed))
        return (None, self._last(ops, x, normed)) if self._last else (x, residual)


class Encoder:
    """Runs the forward pass over whole sequences: the embeddings, the layers and any final norm."""

    mtp = None

    def __init__(self, spec: pooling.Encoder, layers: Layers) -> None:
        self.layers, shard, model = layers, layers.shard, layers.shard.architecture
        tables = (TOKEN_TYPES, "types", spec.token_types), (POSITIONS, "positions", spec.positions)
        self._tables = {
            column: layers.vector(f"model.embed_{name}.weight", Axis(rows), model.hidden)
            for column, name, rows in tables
            if rows and shard.is_first
        }
        self._embedding_norm = LayerNorm("model.embed_norm", spec, layers) if shard.is_first else None
        self._stack = [
            EncoderLayer(f"model.layers.{index}", model.layer_specs[index], spec, layers) for index in shard.layers
        ]
        self._norm = LayerNorm("model.norm", spec, layers) if spec.final_norm and shard.is_last else None

    def __call__(self, ops: Ops) -> Tensor:
        """Returns the last hidden states, [logit rows, hidden], or in a stage before the last, what it sends on."""
        x, residual, is_last = None, self._begin(ops), self.layers.shard.is_last
        for layer in self._stack:
            x, residual = layer(ops, x, residual, select=is_last and layer is self._stack[-1])
        if is_last:
            return self._norm(ops, x, residual) if self._norm else residual
        if x is not None:
            ops.add(x, residual)
        return self.layers.outgoing(ops, residual)

    def _begin(self, ops: Ops) -> Tensor:
        if not self._embedding_norm:
            return self.layers.receive(ops)
        embedded = self.layers.vocabulary.embed(ops)
        for column, table in self._tables.items():
            ops.add_table_rows(embedded, table.weight, column)
        return self._embedding_norm(ops, None, embedded)
