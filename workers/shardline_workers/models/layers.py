"""The layers that hold a model's weights and caches. They are declared with no data, and the loader fills them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardline_kernels.kv8 import KV_DTYPES
from shardline_kernels.ops import Backend, Cache, Group, LowRank, Matrix, Ops, TokenRows
from shardline_workers.kv_cache.spec import CacheBlocks, CacheSpec
from shardline_workers.models.axes import Axis, Split
from shardline_workers.models.sharding import Shard
from shardline_workers.models.specs.attention import QueryScaling
from shardline_workers.models.specs.base import Projection, Rope

TABLE, HEAD = "model.embed_tokens", "lm_head"
ROPE_ROWS = 4096  # of a RoPE table are computed at a time, in float64


@dataclass
class Linear:
    """Stacks named matrices so that one matmul serves them all. If its inputs are sharded, it gives a partial sum."""

    outputs: dict[str, Axis]
    inputs: Axis
    biased: bool
    routed: bool = False  # it is an expert's
    lookup: bool = False  # it is an embedding, whose rows are looked up and never multiplied
    precise: bool = False  # no scheme quantizes it
    partial: bool = False  # its input is a rank's partial sum
    matrix: Matrix = field(init=False)
    changes: list[LowRank | None] = field(default_factory=list)  # by the slot of an adapter

    @property
    def name(self) -> str:
        """Joins the names, as in model.layers.0.mlp.gate_proj+up_proj."""
        first, *others = self.outputs
        return "+".join([first, *(other.rpartition(".")[2] for other in others)])

    def __call__(self, ops: Ops, x: Tensor, wide: bool = False) -> Tensor:
        """Multiplies x and applies the adapters. `wide` gives float32."""
        out = (ops.logits if wide else ops.linear)(x, self.matrix)
        if any(self.changes):
            ops.adapt(x, out, self.changes)
        return out


@dataclass
class Derived:
    """Holds a matrix of floats that is computed from a loaded one. No checkpoint or save has it."""

    source: Linear
    weight: Callable[[Tensor], Tensor]  # from this rank's part of the source's, in float32
    matrix: Matrix = field(init=False)

    def compute(self, backend: Backend, dtype: torch.dtype) -> Tensor:
        """Returns the weight to pack, once the source is loaded."""
        source, _ = backend.unpack(self.source.matrix)
        return self.weight(source.float() if isinstance(source, Tensor) else source.dequantize()).to(dtype)


@dataclass
class Vector:
    """Holds a small tensor that is no matmul's, such as attention's sinks. It is float32, and stays on the host."""

    name: str  # the tensor's
    axis: Axis
    columns: int = field(default=0, kw_only=True)  # with any, it has two dimensions, as a convolution's weight does
    in_every_stage: bool = field(default=False, kw_only=True)
    weight: Tensor = field(init=False)

    @property
    def shape(self) -> tuple[int, ...]:
        """Gives the whole tensor's."""
        return (self.axis.size, self.columns) if self.columns else (self.axis.size,)


@dataclass
class Norm(Vector):
    """Holds an RMSNorm's weight. A call adds x to the residual in place, and returns the normalized sum."""

    eps: float
    offset: float = 0.0
    gain: float = 1.0

    @cached_property
    def factors(self) -> Tensor:
        """Gives what the normalized values are multiplied by. `weight` stays as it was stored, for saving."""
        return (self.weight + self.offset) * self.gain if self.offset or self.gain != 1 else self.weight

    def __call__(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_norm(x, residual, self.factors, self.eps)


@dataclass
class Vocabulary:
    """Holds the embedding and the LM head, both sharded by token. If they are tied, they share one matrix.

    Tokens that an adapter adds belong to the last rank.
    """

    table: Linear
    head: Linear
    tied: bool
    shard: Shard
    group: Group | None
    tables: list[TokenRows | None] = field(default_factory=list)  # these three are by the slot of an adapter
    heads: list[TokenRows | None] = field(default_factory=list)  # `first` counts from the rank's first token
    sizes: list[int] = field(default_factory=list)

    @property
    def held(self) -> list[Linear]:
        """Lists those of the two that this rank's stage has."""
        return [self.table] * self.shard.holds_table + [self.head] * self.shard.holds_head

    @property
    def axis(self) -> Axis:
        return self.table.outputs[self.table.name]

    def span(self, size: int) -> range:
        """Gives this rank's tokens, in a vocabulary of that size."""
        own = self.shard.span(self.axis)
        return range(own.start, max(own.start, size if self.shard.rank == self.shard.tp - 1 else min(size, own.stop)))

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.table.matrix, self.shard.span(self.axis).start)
        if any(self.tables):
            ops.adapt_embedding(x, self.tables)
        if self.group:
            ops.all_reduce(x, self.group)
        return x

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        tp = self.shard.tp
        logits, widths = self.head(ops, x, wide=True), [len(self.axis.span(rank, tp)) for rank in range(tp)]
        if any(self.heads) or len(set(self.sizes)) > 1:
            logits = ops.adapt_logits(x, logits, self.heads, [len(self.span(size)) for size in self.sizes])
            widths[-1] += max(self.sizes) - self.sizes[0]
        if cap := self.shard.architecture.logit_softcap:
            ops.softcap(logits, cap)
        return ops.gather(logits, widths, self.group) if self.group else logits


@dataclass
class LayerCache:
    """Holds one of a layer's caches, once it has been allocated."""

    spec: CacheSpec
    cache: Cache | None = None


class Layers:
    """Makes a model's layers for one rank, and lists them for the loader, the saver and the adapters."""

    def __init__(self, shard: Shard, group: Group | None, max_positions: int) -> None:
        model = shard.architecture
        self.shard, self.hidden = shard, Axis(model.hidden)
        self._group = group
        self._max_positions = max_positions
        self._ropes: dict[Rope, Tensor] = {}
        self._query_factors: dict[QueryScaling, Tensor] = {}
        table, head = (Linear({name: Split(model.vocab_size)}, self.hidden, False) for name in (TABLE, HEAD))
        self.vocabulary = Vocabulary(table, head, model.tied_embeddings or not model.has_lm_head, shard, group)
        self.linears: list[Linear] = []
        self.derived: list[Derived] = []
        self.vectors: list[Vector] = []
        self.caches: list[LayerCache] = []
        self.tower: dict[str, Tensor] = {}  # a vision tower's tensors, each as a matrix. Only rank 0 has any
        self.stacks: list[list[Linear]] = []  # each has the same matrix of all of a layer's experts
        shapes = model.pooler.checkpoint_tensors if model.pooler and shard.is_last else {}
        self.pooler = [self.vector(name, Axis(rows), *columns) for name, (rows, *columns) in shapes.items()]

    def share_weights(self, loaded: "Layers") -> None:
        """Takes the weights of another copy of the same model."""
        for own, other in zip(self.matrices, loaded.matrices, strict=True):
            own.matrix = other.matrix
        for vector, other_vector in zip(self.vectors, loaded.vectors, strict=True):
            vector.weight = other_vector.weight

    def allocate_caches(
        self, backend: Backend, blocks: CacheBlocks, dtype: torch.dtype, kv_dtype: str = "auto"
    ) -> None:
        quantized = KV_DTYPES.get(kv_dtype, dtype)
        for layer in self.caches:
            layer.cache = layer.spec.allocate(backend, blocks, quantized if layer.spec.quantizable else dtype)

    def linear(self, prefix: str, projection: Projection, expert: int | None = None) -> Linear:
        outputs = {f"{prefix}.{name.format(expert)}": axis for name, axis in projection.outputs.items()}
        routed, precise, partial = expert is not None, projection.precise, projection.partial
        self.linears.append(
            Linear(outputs, projection.inputs, projection.bias, routed, precise=precise, partial=partial)
        )
        return self.linears[-1]

    def lookup(self, name: str, tokens: int, width: int) -> Linear:
        """Makes an embedding besides the vocabulary's own, which is sharded by token too."""
        self.linears.append(Linear({name: Split(tokens)}, Axis(width), False, lookup=True))
        return self.linears[-1]

    def derive(self, source: Linear, weight: Callable[[Tensor], Tensor]) -> Derived:
        self.derived.append(Derived(source, weight))
        return self.derived[-1]

    def vector(self, name: str, axis: Axis, columns: int = 0) -> Vector:
        self.vectors.append(Vector(name, axis, columns=columns))
        return self.vectors[-1]

    def norm(self, module: str, eps: float, axis: Axis, gain: float = 1.0, tensor: str = "weight") -> Norm:
        self.vectors.append(norm := Norm(f"{module}.{tensor}", axis, eps, self.shard.architecture.norm_offset, gain))
        return norm

    def cache(self, spec: CacheSpec) -> LayerCache:
        """Makes a layer's cache. An encoder keeps no KV past a layer, so all of its layers take the same one."""
        if not (self.caches and self.shard.architecture.encoder):
            self.caches.append(LayerCache(spec))
        return self.caches[-1]

    def rope(self, spec: Rope) -> Tensor:
        """Gives [tables, positions, rotary_dim]. Angles are rounded to float32, as they were in training."""
        if spec not in self._ropes:
            long = [spec.long_frequencies or spec.frequencies] if self.shard.architecture.short_tokens else []
            tables = np.empty((1 + len(long), self._max_positions, 2 * len(spec.frequencies)), np.float32)
            positions = np.arange(self._max_positions, dtype=np.float32)
            for table, frequencies in zip(tables, (spec.frequencies, *long), strict=True):
                for rows in (slice(first, first + ROPE_ROWS) for first in range(0, len(table), ROPE_ROWS)):
                    angles = np.outer(positions[rows], np.array(frequencies, np.float32)).astype(np.float64)
                    table[rows] = np.hstack([np.cos(angles), np.sin(angles)]) * spec.gain
            self._ropes[spec] = torch.from_numpy(tables)
        return self._ropes[spec]

    def query_factors(self, spec: QueryScaling) -> Tensor:
        """Gives the factor of each position."""
        if spec not in self._query_factors:
            periods = (torch.arange(self._max_positions) + spec.first_position) // spec.period
            self._query_factors[spec] = 1 + spec.beta * periods.float().log1p()
        return self._query_factors[spec]

    def all_reduce(self, ops: Ops, x: Tensor) -> Tensor:
        """All-reduces x across the TP ranks, in place."""
        if self._group:
            ops.all_reduce(x, self._group)
        return x

    def receive(self, ops: Ops) -> Tensor:
        """Gives what the stage before has sent. The ranks' parts are among zeros, so their sum is exact."""
        carried = self.shard.carried(self.shard.layers.start)
        return self.all_reduce(ops, ops.receive(self.shard.span(carried), carried.size))

    def outgoing(self, ops: Ops, x: Tensor) -> Tensor:
        """Gives this rank's part of what the next stage is sent."""
        own = self.shard.span(self.shard.carried(self.shard.layers.stop))
        return ops.columns(x, own.start, own.stop) if self._group else x

    @property
    def matrices(self) -> list[Linear | Derived]:
        return [*self.linears, *self.derived, *self.vocabulary.held]
