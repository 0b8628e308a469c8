"""Defines the forward pass of Gemma 4's per-layer embeddings, which give each layer its own view of a token."""

from torch import Tensor

from shardline_kernels.ops import Ops
from shardline_workers.models.architecture import LayerInput
from shardline_workers.models.axes import Axis
from shardline_workers.models.layers import Layers

MIX = 0.5**0.5  # the weight of each of an input's two terms


class LayerInputs:
    """Makes the layers' inputs. Each mixes a row of a table with a normalized projection of the token's embedding."""

    def __init__(self, spec: LayerInput, layers: Layers) -> None:
        self._width, self._layers, model = spec.width, layers, layers.shard.architecture
        count = len(model.layer_specs)
        self._table = layers.lookup("model.embed_tokens_per_layer", spec.vocab_size, count * spec.width)
        self._projection = layers.linear("model", spec.model_projection(layers.hidden, count))
        self._norm = layers.norm("model.per_layer_projection_norm", model.norm_eps, Axis(spec.width), MIX)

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
        rows, projected = (ops.columns(each, layer * self._width, (layer + 1) * self._width) for each in terms)
        ops.add(self._norm(ops, None, projected), rows)
        return rows


class LayerInputGate:
    """Gates a layer's input by the residual, and gives what that adds to the residual. It is not sharded."""

    def __init__(self, prefix: str, spec: LayerInput, eps: float, layers: Layers) -> None:
        self._gate, self._output = (layers.linear(prefix, each) for each in spec.projections(layers.hidden))
        self._norm = layers.norm(f"{prefix}.post_per_layer_input_norm", eps, layers.hidden)
        self._activation = spec.activation

    def __call__(self, ops: Ops, residual: Tensor, layer_input: Tensor) -> Tensor:
        gated = ops.act_and_mul(ops.concat(self._gate(ops, residual), layer_input), self._activation)
        return self._norm(ops, None, self._output(ops, gated))
