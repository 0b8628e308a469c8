"""The parts of a model that hold weights or KV. They name their axes; `Shard` says how each axis is cut.

A model declares its parts with no data, and the loader fills them.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shardline_kernels.group import Group
from shardline_kernels.ops import Matrix, Ops
from shardline_workers.weights.sharding import Axis, Shard


@dataclass
class Linear:
    """The named matrices, stacked so that one product serves them all."""

    outputs: dict[str, Axis]
    inputs: Axis
    biased: bool
    group: Group | None  # set if each rank holds only some inputs, so that its result is a partial sum
    matrix: Matrix = field(init=False)

    @property
    def name(self) -> str:
        """Such as model.layers.0.mlp.gate_proj+up_proj."""
        first, *others = self.outputs
        return "+".join([first, *(other.rpartition(".")[2] for other in others)])

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        out = ops.linear(x, self.matrix)
        if self.group:
            ops.all_reduce(out, self.group)
        return out


@dataclass
class Norm:
    name: str
    eps: float
    weight: Tensor = field(init=False)

    def __call__(self, ops: Ops, x: Tensor | None, residual: Tensor) -> Tensor:
        return ops.add_norm(x, residual, self.weight, self.eps)


@dataclass
class Vocabulary:
    """The embedding and the output head, both cut by token. Tied, they share one matrix."""

    table: Linear
    head: Linear
    tied: bool
    shard: Shard
    group: Group | None

    def embed(self, ops: Ops) -> Tensor:
        x = ops.embed(self.table.matrix, self.shard.span(Axis.VOCAB).start)
        if self.group:
            ops.all_reduce(x, self.group)
        return x

    def logits(self, ops: Ops, x: Tensor) -> Tensor:
        logits = ops.logits(x, self.head.matrix)
        return ops.gather(logits, self.shard.widths(Axis.VOCAB), self.group) if self.group else logits


@dataclass
class SelfAttention:
    rope: Tensor
    scale: float
    cache: object = field(init=False)

    def __call__(self, ops: Ops, qkv: Tensor) -> Tensor:
        return ops.attention(ops.store_kv(qkv, self.rope, self.cache), self.cache, self.scale)


class Parts:
    """Makes a model's parts for one rank, and lists them for the loader."""

    def __init__(self, shard: Shard, group: Group | None, max_positions: int) -> None:
        self.shard = shard
        self._group = group
        self._max_positions = max_positions
        self.linears: list[Linear] = []
        self.norms: list[Norm] = []
        self.vocabularies: list[Vocabulary] = []
        self.attentions: list[SelfAttention] = []

    def linear(self, outputs: dict[str, Axis], inputs: Axis, bias: bool = False) -> Linear:
        self.linears.append(Linear(outputs, inputs, bias, None if inputs is Axis.HIDDEN else self._group))
        return self.linears[-1]

    def norm(self, name: str) -> Norm:
        self.norms.append(Norm(name, self.shard.architecture.norm_eps))
        return self.norms[-1]

    def vocabulary(self, table: str, head: str) -> Vocabulary:
        matrices = [Linear({name: Axis.VOCAB}, Axis.HIDDEN, False, None) for name in (table, head)]
        tied = self.shard.architecture.tied_embeddings
        self.vocabularies.append(Vocabulary(matrices[0], matrices[1], tied, self.shard, self._group))
        return self.vocabularies[-1]

    def self_attention(self) -> SelfAttention:
        self.attentions.append(SelfAttention(self._rope, self.shard.architecture.head_dim**-0.5))
        return self.attentions[-1]

    @cached_property
    def _rope(self) -> Tensor:
        """[positions, head_dim]. Angles are rounded to float32, as they were when the model was trained."""
        architecture = self.shard.architecture
        frequencies = np.array(architecture.rope_frequencies, dtype=np.float32)
        angles = np.outer(np.arange(self._max_positions, dtype=np.float32), frequencies).astype(np.float64)
        return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)]) * architecture.rope_gain).float()
