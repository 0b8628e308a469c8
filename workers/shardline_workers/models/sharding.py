"""Measures one rank's part of a model, for sizing and planning. It imports no torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from shardline_workers.kv_cache.spec import CacheSpec, PagedLatent
from shardline_workers.models.architecture import Architecture
from shardline_workers.models.axes import Axis, Split
from shardline_workers.models.specs.base import MixerSpec, Projection
from shardline_workers.models.specs.feed_forward import Mlp, MoE


@dataclass(frozen=True)
class Shard:
    """Describes one rank's part of a model. With the default rank and TP size, it is the whole model."""

    architecture: Architecture
    rank: int = 0
    tp: int = 1

    def span(self, axis: Axis) -> range:
        return axis.span(self.rank, self.tp)

    def is_copy(self, axis: Axis) -> bool:
        """Tells whether an earlier rank has this very span. Spans do not otherwise overlap."""
        return any(axis.span(rank, self.tp) == self.span(axis) for rank in range(self.rank))

    @property
    def caches(self) -> Counter[CacheSpec]:
        """Counts the caches of each kind. A layer may have several, or none. An encoder's layers share one."""
        eager = self.architecture.eager
        caches = Counter[CacheSpec](kv.cache(self.rank, self.tp) for kv in (eager.kv if eager else ()))
        for mixer, count in self._mixers:
            for cache in mixer.caches(self.rank, self.tp):
                caches[cache] = 1 if self.architecture.encoder else caches[cache] + count
        if self.architecture.mtp_layers:
            caches[PagedLatent(len(self.span(self.architecture.mtp_columns)))] += 1
        return caches

    @property
    def layer_shapes(self) -> Iterator[tuple[int, int, int]]:
        """Yields the rows, the columns and the number of the layers' matrices that a scheme may quantize."""
        projections = self.architecture.projections
        return ((*self._shape(each), count * each.copies) for each, count in projections if not each.precise)

    @property
    def vocabulary_shape(self) -> tuple[int, int, int]:
        """Gives the same for the embedding and the output head."""
        model = self.architecture
        rows = model.vocab_size if model.eager else len(self.span(Split(model.vocab_size)))
        return rows, model.hidden, 2 if model.has_lm_head and not model.tied_embeddings else 1

    @property
    def layer_weights(self) -> int:
        if eager := self.architecture.eager:
            return eager.weights(self.rank, self.tp)
        return sum(rows * columns * count for rows, columns, count in self.layer_shapes)

    @property
    def active_layer_weights(self) -> int:
        """Counts the layers' weights that one token goes through."""
        if eager := self.architecture.eager:
            return eager.weights(self.rank, self.tp, active=True)
        projections = self.architecture.projections
        return sum(prod(self._shape(each)) * count * each.active for each, count in projections if not each.precise)

    @property
    def router_weights(self) -> int:
        """Counts the weights that are never quantized: routers, an encoder's tables, precise and derived matrices."""
        precise = sum(prod(self._shape(each)) * count for each, count in self.architecture.projections if each.precise)
        routers = sum(moe.count * count for moe, count in self._moes) * self.architecture.hidden
        encoder = self.architecture.encoder
        tables = (encoder.positions + encoder.token_types) * self.architecture.hidden if encoder else 0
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
        return self.head_weights * self.vocabulary_shape[2] + per_layer

    @property
    def expert_share(self) -> float:
        """Gives the share of a layer's routed experts that one token chooses."""
        if eager := self.architecture.eager:
            return eager.expert_share
        return max((moe.chosen / moe.count for moe, _ in self._moes), default=1.0)

    @property
    def attention_ops(self) -> int:
        """Counts the arithmetic, over all layers, for one token to attend to one position."""
        if eager := self.architecture.eager:
            return eager.attention_ops(self.rank, self.tp)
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

    @property
    def _mixers(self) -> list[tuple[MixerSpec, int]]:
        return [(kind.mixer, count) for kind, count in self.architecture.kinds.items() if kind.mixer]

    @property
    def _moes(self) -> list[tuple[MoE, int]]:
        kinds = self.architecture.kinds.items()
        return [(kind.feed_forward, count) for kind, count in kinds if isinstance(kind.feed_forward, MoE)]

    def _shape(self, projection: Projection) -> tuple[int, int]:
        return sum(len(self.span(axis)) for axis in projection.outputs.values()), len(self.span(projection.inputs))
