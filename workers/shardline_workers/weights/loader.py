"""Fills a model's parts with one rank's slices of a checkpoint, one matrix at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardline_kernels.ops import Backend, Weight
from shardline_kernels.quantized import Quantizer
from shardline_workers.errors import SetupError
from shardline_workers.models.parts import Linear, Parts, Vocabulary
from shardline_workers.spec import Weights
from shardline_workers.weights.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint, Shapes
from shardline_workers.weights.hub import OnBytes
from shardline_workers.weights.schemes import Precision, Scheme
from shardline_workers.weights.sharding import Axis
from shardline_workers.weights.source import Dummy, Source

DERIVED = "rotary_emb.inv_freq"  # older checkpoints store what the config already says

OnProgress = Callable[[str, int, int], None]  # a stage, and how much of its total is done. It may raise, to cancel


def load_weights(weights: Weights, parts: Parts, backend: Backend, threads: int, on_progress: OnProgress) -> int:
    """Returns the bytes that the rank now holds."""
    checkpoint = open_checkpoint(weights.source, parts, lambda *done: on_progress("downloading", *done))
    loader = Loader(parts, checkpoint, backend, getattr(torch, weights.dtype), threads)
    return loader.load(weights.scheme, lambda *done: on_progress("loading", *done))


def _expected_shapes(parts: Parts) -> Shapes:
    size = parts.shard.size
    shapes: Shapes = {f"{norm.name}.weight": (size(Axis.HIDDEN),) for norm in parts.norms}
    tables = [matrix for v in parts.vocabularies for matrix in ([v.table] if v.tied else [v.table, v.head])]
    for linear in (*tables, *parts.linears):
        for name, axis in linear.outputs.items():
            shapes[f"{name}.weight"] = (size(axis), size(linear.inputs))
            if linear.biased:
                shapes[f"{name}.bias"] = (size(axis),)
    return shapes


def open_checkpoint(source: Source, parts: Parts, on_bytes: OnBytes) -> Checkpoint:
    """Fetches the files if this node lacks them, and checks that they hold exactly the model's tensors."""
    if isinstance(source, Dummy):
        return DummyCheckpoint(_expected_shapes(parts))
    checkpoint = SafetensorsCheckpoint(source.fetch(on_bytes))
    for vocabulary in parts.vocabularies:
        stored = [matrix for matrix in (vocabulary.table, vocabulary.head) if _weight_name(matrix) in checkpoint.shapes]
        if vocabulary.tied and stored:  # a tied matrix may be stored under either name
            vocabulary.table.outputs = stored[0].outputs
    _check_tensors(parts, checkpoint)
    return checkpoint


def _check_tensors(parts: Parts, checkpoint: Checkpoint) -> None:
    expected, found = _expected_shapes(parts), checkpoint.shapes
    for vocabulary in parts.vocabularies:
        if (head := _weight_name(vocabulary.head)) in found:
            expected[head] = expected[_weight_name(vocabulary.table)]
    if missing := [name for name in expected if name not in found]:
        raise SetupError(f"The checkpoint lacks the tensor {_some(missing)}, which its config calls for.")
    if extra := [name for name in found if name not in expected and not name.endswith(DERIVED)]:
        raise SetupError(f"The checkpoint has the tensor {_some(extra)}, which its config has no place for.")
    for name, shape in expected.items():
        if found[name] != shape:
            raise SetupError(
                f"The tensor {name} has the shape {list(found[name])}; the config calls for {list(shape)}."
            )


class Loader:
    def __init__(
        self, parts: Parts, checkpoint: Checkpoint, backend: Backend, dtype: torch.dtype, threads: int
    ) -> None:
        self._parts = parts
        self._span = parts.shard.span
        self._checkpoint = checkpoint
        self._backend = backend
        self._dtype = dtype
        self._quantize = Quantizer(threads)

    def load(self, scheme: Scheme, on_progress: Callable[[int, int], None]) -> int:
        """Returns the bytes that the rank now holds."""
        parts, held = self._parts, 0
        for norm in parts.norms:
            norm.weight = self._checkpoint.read(f"{norm.name}.weight", self._span(Axis.HIDDEN)).to(
                torch.float32, copy=True
            )
            held += norm.weight.nbytes
        for vocabulary in parts.vocabularies:
            held += self._fill(vocabulary.table, scheme.vocabulary)
            if self._shares_table(vocabulary):
                vocabulary.head.matrix = vocabulary.table.matrix
            else:
                held += self._fill(vocabulary.head, scheme.vocabulary)
        for done, linear in enumerate(parts.linears):
            on_progress(done, len(parts.linears))
            held += self._fill(linear, scheme.precision(linear.name))
        return held

    def _shares_table(self, vocabulary: Vocabulary) -> bool:
        """A tied checkpoint may store the head as well. If that copy differs, it is used, as in transformers."""
        names = [_weight_name(vocabulary.table), _weight_name(vocabulary.head)]
        if not vocabulary.tied or names[1] not in self._checkpoint.shapes:
            return vocabulary.tied
        table, head = (self._checkpoint.read(name, self._span(Axis.VOCAB)) for name in names)
        return table.dtype == head.dtype and torch.equal(table, head)

    def _fill(self, linear: Linear, precision: Precision | None) -> int:
        bias = None
        if linear.biased and (linear.group is None or linear.group.rank == 0):  # a sum over ranks takes it once
            bias = self._stack(linear, "bias")
        linear.matrix = self._backend.pack(self._weight(linear, precision), bias)
        return linear.matrix.nbytes

    def _weight(self, linear: Linear, precision: Precision | None) -> Weight:
        columns = self._span(linear.inputs)
        if precision is None:
            return self._stack(linear, "weight", columns).to(self._dtype)
        # Groups belong to the whole tensor, so one that the cut splits is read and quantized whole.
        first = columns.start - columns.start % precision.group
        end = min(columns.stop + -columns.stop % precision.group, self._parts.shard.size(linear.inputs))
        weight = self._stack(linear, "weight", range(first, end))
        whole = self._quantize(weight, precision.bits, precision.group, precision.floating)
        return whole.columns(columns.start - first, columns.stop - first)

    def _stack(self, linear: Linear, kind: str, *columns: range) -> Tensor:
        read = self._checkpoint.read
        slices = [read(f"{name}.{kind}", self._span(axis), *columns) for name, axis in linear.outputs.items()]
        return slices[0] if len(slices) == 1 else torch.cat(slices)


def _weight_name(linear: Linear) -> str:
    return f"{linear.name}.weight"


def _some(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"
