"""Measures one rank's part of a model, for sizing and planning. It imports no torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from shardline_workers.kv_cache.spec import CacheSpec, PagedLatent
from shardline_workers.models.architecture import Architecture, LayerSpec
from shardline_workers.models.axes import Axis, Split, Units
from shardline_workers.models.eager import EagerKv
from shardline_workers.models.specs.base import MixerSpec, Projection
from shardline_workers.models.specs.feed_forward import Mlp, MoE


@dataclass(frozen=True)
class Shard:
    """Describes one rank's part of a model. With the defaults, it is the whole model."""

    architecture: Architecture
    rank: int = 0  # within its stage's TP group
    tp: int = 1
    stage: int = 0
    cuts: tuple[int, ...] = ()  # the first layer of each pipeline stage after the first

    @property
    def number(self) -> int:
        """Gives its rank among all of a replica's. The last stage's come first, so rank 0 has the logits."""
        return (len(self.cuts) - self.stage) * self.tp + self.rank

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == len(self.cuts)

    @property
    def layers(self) -> range:
        return range(*(0, *self.cuts, self.architecture.layer_count)[self.stage : self.stage + 2])

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return self.architecture.layer_specs[self.layers.start : self.layers.stop]

    @property
    def mtp_layers(self) -> tuple[LayerSpec, ...]:
        return self.architecture.mtp_layers if self.is_last else ()

    @property
    def holds_head(self) -> bool:
        """Tells whether it has the LM head. A whole model with none has its embedding in that place."""
        return self.is_last and (self.is_first or self.architecture.has_lm_head)

    @property
    def holds_table(self) -> bool:
        """Tells whether it has the embedding. The last stage needs it as a tied head, or for an MTP head."""
        return self.is_first or (self.holds_head and self.architecture.tied_embeddings) or bool(self.mtp_layers)

    def carried(self, layer: int) -> Axis:
        """Describes what a stage that begins at a layer is sent: the residual, and the later layers' own inputs.

        Each of a stage's ranks sends only its span, so that a value crosses the network once.
        """
        model, inputs = self.architecture, self.architecture.layer_input
        width = model.hidden + (2 * inputs.width * (model.layer_count - layer) if inputs else 0)
        return Units(width, width)

    def span(self, axis: Axis) -> range:
        return axis.span(self.rank, self.tp)

    def is_copy(self, axis: Axis) -> bool:
        """Tells whether an earlier rank has this very span. Spans do not otherwise overlap."""
        return any(axis.span(rank, self.tp) == self.span(axis) for rank in range(self.rank))

    @property
    def caches(self) -> Counter[CacheSpec]:
        """Counts the caches of each kind. A layer may have several, or none. An encoder's layers share one."""
        caches = Counter[CacheSpec](kv.cache(self.rank, self.tp) for kv in self.eager_kv)
        for mixer, count in self._mixers:
            for cache in mixer.caches(self.rank, self.tp):
                caches[cache] = 1 if self.architecture.encoder else caches[cache] + count
        if self.mtp_layers:
            caches[PagedLatent(len(self.span(self.architecture.mtp_columns)))] += 1
        return caches

    @property
    def layer_shapes(self) -> Iterator[tuple[int, int, int]]:
        """Yields the rows, the columns and the number of the layers' matrices that a scheme may quantize."""
        return ((*self._shape(each), count * each.copies) for each, count in self.projections if not each.precise)

    @property
    def vocabulary_shape(self) -> tuple[int, int, int]:
        """Gives the same for the embedding and the output head."""
        model = self.architecture
        rows = model.vocab_size if model.eager else len(self.span(Split(model.vocab_size)))
        own_head = model.has_lm_head and not model.tied_embeddings
        return rows, model.hidden, 1 + own_head if model.eager else self.holds_table + (self.holds_head and own_head)

    @property
    def layer_weights(self) -> int:
        if eager := self.architecture.eager:
            return eager.weights(self.rank, self.tp) * len(self.layers) // eager.layers
        return sum(rows * columns * count for rows, columns, count in self.layer_shapes)

    @property
    def active_layer_weights(self) -> int:
        """Counts the layers' weights that one token goes through."""
        if eager := self.architecture.eager:
            return eager.weights(self.rank, self.tp, active=True) * len(self.layers) // eager.layers
        projections = self.projections
        return sum(prod(self._shape(each)) * count * each.active for each, count in projections if not each.precise)

    @property
    def router_weights(self) -> int:
        """Counts the weights that are never quantized: routers, an encoder's tables, precise and derived matrices."""
        precise = sum(prod(self._shape(each)) * count for each, count in self.projections if each.precise)
        routers = sum(moe.count * count for moe, count in self._moes) * self.architecture.hidden
        encoder = self.architecture.encoder
        tables = (
            (encoder.positions + encoder.token_types) * self.architecture.hidden if encoder and self.is_first else 0
        )
        return routers + tables + precise + self.derived_weights

    @property
    def derived_weights(self) -> int:
        """Counts the weights that are computed at load, which no checkpoint has."""
        return sum(mixer.derived_weights(self.rank, self.tp) * count for mixer, count in self._mixers)

    @property
    def head_weights(self) -> int:
        rows, columns, _ = self.vocabulary_shape
        return rows * columns

    @property
    def vocabulary_weights(self) -> int:
        """Counts the weights of the embedding, the LM head and any per-layer embedding."""
        model, inputs = self.architecture, self.architecture.layer_input
        per_layer = len(self.span(Split(inputs.vocab_size))) * inputs.width * len(model.layer_specs) if inputs else 0
        return self.head_weights * self.vocabulary_shape[2] + per_layer * self.is_first

    @property
    def expert_share(self) -> float:
        """Gives the share of a layer's routed experts that one token chooses."""
        if eager := self.architecture.eager:
            return eager.expert_share
        return max((moe.chosen / moe.count for moe, _ in self._moes), default=1.0)

    @property
    def attention_ops(self) -> int:
        """Counts the arithmetic, over all layers, for one token to attend to one position."""
        if self.architecture.eager:
            return sum(kv.attention_ops(self.rank, self.tp) for kv in self.eager_kv)
        return sum(mixer.attention_ops(self.rank, self.tp) * count for mixer, count in self._mixers)

    def workspace_floats(self, tokens: int, context: int) -> int:
        """Estimates, on the safe side, the activations of a step of so many tokens, and a context's RoPE tables."""
        model = self.architecture

        def mlp(width: int) -> int:
            return 3 * len(self.span(Split(width)))

        def experts(moe: MoE) -> int:
            return moe.chosen * (mlp(moe.expert.width) + model.hidden) + mlp(moe.shared.width if moe.shared else 0)

        dense = [kind.feed_forward.width for kind in model.kinds if isinstance(kind.feed_forward, Mlp)]
        widths = mlp(max([model.intermediate, *dense])) + (6 + self.tp) * model.hidden
        widths += max((each.workspace_floats(self.rank, self.tp) for each, _ in self._mixers), default=4 * model.hidden)
        widths += max((experts(moe) for moe, _ in self._moes), default=0)
        widths += 3 * model.layer_input.width * len(model.layer_specs) if model.layer_input else 0
        widths += 6 * model.hidden if model.mtp_layers else 0
        ropes = {rope: width for mixer, _ in self._mixers for rope, width in mixer.ropes.items()}
        return tokens * widths + min(context, model.max_positions) * sum(ropes.values())

    @cached_property
    def _kinds(self) -> Counter[LayerSpec]:
        return Counter(self.layer_specs + self.mtp_layers) if self.cuts else self.architecture.kinds

    @cached_property
    def projections(self) -> list[tuple[Projection, int]]:
        """Lists the projections of each kind of layer, with the number of layers of that kind."""
        model, hidden, inputs = self.architecture, Axis(self.architecture.hidden), self.architecture.layer_input
        own = [(inputs.model_projection(hidden, model.layer_count), 1)] if inputs and self.is_first else []
        own += [(model.mtp_projection, 1)] if self.mtp_layers else []
        return [(each, count) for kind, count in self._kinds.items() for each in kind.projections(hidden)] + own

    @property
    def eager_kv(self) -> list[EagerKv]:
        eager = self.architecture.eager
        return [kv for kv in eager.kv if kv.layer in self.layers] if eager else []

    @property
    def _mixers(self) -> list[tuple[MixerSpec, int]]:
        return [(kind.mixer, count) for kind, count in self._kinds.items() if kind.mixer]

    @property
    def _moes(self) -> list[tuple[MoE, int]]:
        kinds = self._kinds.items()
        return [(kind.feed_forward, count) for kind, count in kinds if isinstance(kind.feed_forward, MoE)]

    def _shape(self, projection: Projection) -> tuple[int, int]:
        return sum(len(self.span(axis)) for axis in projection.outputs.values()), len(self.span(projection.inputs))
