"""Defines the forward pass of Gemma 4's per-layer embeddings, which give each layer its own view of a token."""

from torch import Tensor

from shardline_kernels.ops import Ops
from shardline_workers.models.architecture import LayerInput
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import Layers

MIX = 0.5**0.5  # the weight of each of an input's two terms


class LayerInputs:
    """Makes the layers' inputs. Each mixes a row of a table with a normalized projection of the token's embedding.

    The first stage makes both terms for all layers, and each stage sends the later layers' on beside the residual.
    """

    def __init__(self, spec: LayerInput, layers: Layers) -> None:
        self._width, self._layers, model = spec.width, layers, layers.shard.architecture
        count, self._own = len(model.layer_specs), layers.shard.layers
        if layers.shard.is_first:
            self._table = layers.lookup("model.embed_tokens_per_layer", spec.vocab_size, count * spec.width)
            self._projection = layers.linear("model", spec.model_projection(layers.hidden, count))
        self._norm = layers.norm("model.per_layer_projection_norm", model.norm_eps, Axis(spec.width), MIX)
        self._norm.in_every_stage = True

    def terms(self, ops: Ops, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the table's rows and the projection, each [rows, layers * width]."""
        [tokens] = self._table.outputs.values()
        rows = self._layers.all_reduce(ops, ops.embed(self._table.matrix, self._layers.shard.span(tokens).start))
        projected = self._projection(ops, embedded)
        ops.scale(rows, self._width**0.5 * MIX)
        ops.scale(projected, self._layers.hidden.size**-0.5)
        return rows, projected

    def take(self, ops: Ops, terms: tuple[Tensor, Tensor], layer: int) -> Tensor:
        """Returns one layer's input."""
        first = (layer - self._own.start) * self._width
        rows, projected = (ops.columns(each, first, first + self._width) for each in terms)
        ops.add(self._norm(ops, None, projected), rows)
        return rows

    def pack(self, ops: Ops, residual: Tensor, terms: tuple[Tensor, Tensor]) -> Tensor:
        """Joins the residual and the terms of the layers that are left, for the next stage."""
        rows, projected = (ops.columns(each, len(self._own) * self._width, each.shape[1]) for each in terms)
        return ops.concat(residual, ops.concat(rows, projected))

    def unpack(self, ops: Ops, carried: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Undoes the `pack` of the stage before."""
        hidden, end = self._layers.hidden.size, carried.shape[1]
        middle = (hidden + end) // 2
        terms = ops.columns(carried, hidden, middle), ops.columns(carried, middle, end)
        return ops.columns(carried, 0, hidden), terms


class LayerInputGate:
    """Gates a layer's input by the residual, and gives what that adds to the residual. It is not sharded."""

    def __init__(self, prefix: str, spec: LayerInput, eps: float, layers: Layers) -> None:
        self._gate, self._output = (layers.linear(prefix, each) for each in spec.projections(layers.hidden))
        self._norm = layers.norm(f"{prefix}.post_per_layer_input_norm", eps, layers.hidden)
        self._activation = spec.activation

    def __call__(self, ops: Ops, residual: Tensor, layer_input: Tensor) -> Tensor:
        gated = ops.act_and_mul(ops.concat(self._gate(ops, residual), layer_input), self._activation)
        return self._norm(ops, None, self._output(ops, gated))
