"""Stands in for a model's packed matrices, so that a pass over the reference ops reads each only when it is needed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardline_workers.checkpoints.formats.checkpoint import Checkpoint
from shardline_workers.models.layers import HEAD, Derived, Layers, Linear


@dataclass(eq=False)
class Probe:
    """Reads one matrix from the checkpoint, and holds none of it."""

    linear: Linear
    checkpoint: Checkpoint
    nbytes: int = 0

    @property
    def size(self) -> int:
        return self.linear.inputs.size * sum(axis.size for axis in self.linear.outputs.values())

    def read(self, kind: str = "weight") -> Tensor:
        names = [f"{name}.{kind}" for name in self.linear.outputs]
        parts = [self.checkpoint.read(name, range(self.checkpoint.tensors[name].shape[0])) for name in names]
        return torch.cat(parts) if parts[1:] else parts[0]

    def bias(self) -> Tensor | None:
        return self.read("bias").float() if self.linear.biased else None


@dataclass
class DerivedProbe:
    """Computes a derived matrix when a reference op asks for its floats."""

    derived: Derived
    source: Probe
    nbytes: int = 0

    def widen(self) -> Tensor:
        return self.derived.weight(self.source.read().float())


def install_probes(layers: Layers, checkpoint: Checkpoint) -> list[Probe]:
    """Reads a whole model's vectors, and gives each matrix a probe. Returns those of the layers' matrices."""
    probes, vocabulary = [Probe(each, checkpoint) for each in layers.linears], layers.vocabulary
    for probe in probes:
        probe.linear.matrix = probe
    table, head = Probe(vocabulary.table, checkpoint), Probe(vocabulary.head, checkpoint)
    # A tied checkpoint may store the head as well. If that copy differs, it is used, as the loader does.
    tied = vocabulary.tied and (f"{HEAD}.weight" not in checkpoint.tensors or _same(head.read(), table.read()))
    vocabulary.table.matrix, vocabulary.head.matrix = table, table if tied else head
    for derived in layers.derived:
        derived.matrix = DerivedProbe(derived, Probe(derived.source, checkpoint))
    for vector in layers.vectors:
        vector.weight = checkpoint.read(vector.name, layers.shard.span(vector.axis)).float()
    return probes


def _same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)
