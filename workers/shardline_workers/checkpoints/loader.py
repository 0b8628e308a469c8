"""Fills a model's layers with one rank's slices of a checkpoint.

Each thread takes a run of rows, and reads, verifies, quantizes and repacks it while it is in the CPU's cache.
"""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from shardline_core.cache import StartCache
from shardline_core.errors import SetupError
from shardline_core.storage.pool import Pool
from shardline_kernels.nibbles import Nibbles
from shardline_kernels.ops import Backend, Matrix
from shardline_kernels.quantized import FP8, Quantized, Stack
from shardline_kernels.quantizer import Quantizer
from shardline_workers.checkpoints.formats.checkpoint import Checkpoint
from shardline_workers.checkpoints.opening import open_checkpoint
from shardline_workers.checkpoints.schemes import Precision
from shardline_workers.checkpoints.tower import read_tower
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.models.decoder import whole_layers
from shardline_workers.models.layers import HEAD, TABLE, Layers, Linear

if TYPE_CHECKING:
    from shardline_kernels.cpu.layout import Arena, Panels

OnProgress = Callable[[str, int, int], None]  # a stage, and how much of its total is done. It may raise, to cancel
Form = Tensor | Quantized  # a weight with no rows, which shows only its type and quantization


@dataclass
class Progress:
    """Remembers how far a load is, so that it can be reported again while the load waits."""

    on_progress: OnProgress
    stage: str = "opening"
    done: int = 0
    total: int = 0

    def report(self) -> None:
        self.on_progress(self.stage, self.done, self.total)

    def enter(self, stage: str, done: int, total: int) -> None:
        self.stage, self.done, self.total = stage, done, total
        self.report()


def load_weights(
    weights: Weights,
    layers: Layers,
    backend: Backend,
    threads: int,
    on_progress: OnProgress,
    cache: StartCache | None = None,
) -> int:
    """Fills `layers`, and returns the bytes that they now hold. The stage "loading" counts the bytes read."""
    progress = Progress(on_progress)
    with contextlib.ExitStack() as cleanup, Pool(max(threads, weights.source.concurrency), progress.report) as pool:

        def on_bytes(done: int, total: int) -> None:
            if pool.stop.is_set():
                raise CancelledError
            progress.enter("downloading", done, total)

        checkpoint = pool.run(
            partial(open_checkpoint, weights.source, whole_layers(layers), cleanup, on_bytes, pool.stop, weights.dtype)
        )
        if checkpoint.scheme not in (None, weights.scheme):
            raise SetupError(
                f"{checkpoint.what} is already quantized, so it cannot be held as {weights.scheme.name}. "
                "Load an unquantized source."
            )
        layers.tower = read_tower(checkpoint, weights, layers.shard.number, pool)
        tower_bytes = sum(each.nbytes for each in layers.tower.values())
        loader = Loader(weights, layers, checkpoint, backend, pool, progress)
        if not backend.name.startswith("cpu-"):
            return tower_bytes + loader.load(None)
        return tower_bytes + loader.load_panels(cache or StartCache())


class RowRun(NamedTuple):
    """Names a run of a tensor's rows, which one thread reads and packs at once."""

    name: str
    rows: range
    columns: range
    first: int  # its first row in the rank's matrix
    cost: int
    tied_head: str | None  # the name of a tied LM head's tensor, which is compared with these rows


class MatrixPlan(NamedTuple):
    """Lists the reads that fill one of the rank's matrices."""

    linear: Linear
    precision: Precision | None  # what it is to be quantized to
    runs: list[RowRun]


class HostMatrix:
    """Collects a matrix in host memory, for a back end that packs only whole matrices."""

    def __init__(self, outputs: int, form: Form) -> None:
        def tall(like: Tensor) -> Tensor:
            return like.new_zeros(outputs, like.shape[1])

        self.weight = (
            tall(form) if isinstance(form, Tensor) else form.with_values(tall(form.values), lambda _, p: tall(p))
        )

    def put(self, first: int, rows: Form | Nibbles) -> None:
        rows = rows.widen() if isinstance(rows, Nibbles) else rows
        for whole, run in zip(_tensors(self.weight), _tensors(rows), strict=True):
            whole[first : first + len(run)] = run


class MatrixBuilder:
    """Assembles a matrix from runs of rows, which threads put in any order. It has a part for each quantized form.

    `modules` gives each stacked module's rows and form. With an `arena`, the CPU kernels' layout is filled in place,
    so each byte is written once and none is held twice.
    """

    def __init__(self, modules: list[tuple[int, Form]], bias: Tensor | None, arena: "Arena | None") -> None:
        heights: list[int] = []
        forms: list[Form] = []
        for height, form in [module for module in modules if module[0]] or modules[:1]:
            if forms and _alike(forms[-1], form):
                heights[-1] += height
            else:
                heights.append(height)
                forms.append(form)
        self._bias, self._firsts = bias, [0, *accumulate(heights[:-1])]
        self._host = [] if arena else list(map(HostMatrix, heights, forms))
        self._panels: list[Panels] = []
        if arena:
            from shardline_kernels.cpu.layout import blank

            biases = [None] * len(heights) if bias is None else bias.split(heights)
            self._panels = [blank(*each, arena) for each in zip(heights, forms, biases, strict=True)]

    def put(self, first: int, rows: Form | Nibbles) -> None:
        part = bisect_right(self._firsts, first) - 1
        (self._panels or self._host)[part].put(first - self._firsts[part], rows)

    def finish(self, backend: Backend) -> Matrix:
        if weights := tuple(part.weight for part in self._host):
            return backend.pack(Stack(weights) if weights[1:] else weights[0], self._bias)
        from shardline_kernels.cpu.layout import stack

        return stack(self._panels) if self._panels[1:] else self._panels[0]


Task = tuple[MatrixPlan, MatrixBuilder, RowRun | None]  # None marks the end of a matrix


class Loader:
    """Plans the reads of one rank's slices, and runs them on a thread pool."""

    def __init__(
        self, weights: Weights, layers: Layers, checkpoint: Checkpoint, backend: Backend, pool: Pool, progress: Progress
    ) -> None:
        self._scheme, self._dtype = weights.scheme, getattr(torch, weights.dtype)
        self._layers, self._span = layers, layers.shard.span
        self._checkpoint, self._pool, self._progress = checkpoint, pool, progress
        self._weights, self._backend = weights, backend
        self._arena: Arena | None = None
        self._filled = False  # whether the arena's tensors hold the weights already
        self._differing: set[str] = set()  # the tied heads that differ from their tables
        self._stacks = {stack[-1].name: stack for stack in layers.stacks}
        self._vectors: dict[str, Tensor] = {}

    def load_panels(self, cache: StartCache) -> int:
        """Loads for the CPU's kernels. It maps the matrices from the cache, and first puts them there if it can."""
        from shardline_kernels.cpu.layout import Arena  # other back ends do without the C++ extension
        from shardline_workers.checkpoints.packed_cache import RecordingArena, StaleEntry, find_entry, map_entry

        def from_cache() -> int | None:
            if entry and (mapped := map_entry(entry, self._weights.ranks, self._pool)):
                self._differing = mapped.differing
                try:
                    return self.load(mapped, filled=True)
                except StaleEntry:
                    entry.discard()
            return None

        find = partial(find_entry, cache, self._weights, self._layers, self._backend.name)
        entry = self._pool.run(find)
        if (held := from_cache()) is not None:
            return held
        self._differing = set()
        if not entry or not entry.limit:
            return self.load(Arena())
        held = self.load(arena := RecordingArena())
        if self._pool.run(find) == entry:  # or else the source was written meanwhile
            arena.keep(entry, self._differing, self._pool)
            from_cache()
        return held

    def load(self, arena: "Arena | None", filled: bool = False) -> int:
        """Fills the layers, and returns their bytes. With an `arena`, the CPU kernels' layout is written in place."""
        self._arena, self._filled = arena, filled
        layers, scheme, vocabulary = self._layers, self._scheme, self._layers.vocabulary
        tensors = self._checkpoint.tensors
        if scheme.imported:  # finding a form may read the file, so all are found in parallel
            list(self._pool.map(lambda each: each.form(), filter(None, (each.quantized for each in tensors.values()))))
        # A tied checkpoint may store the head as well. If that copy differs, it is used, as in transformers.
        head, table = f"{HEAD}.weight", f"{TABLE}.weight"
        stored = head in tensors and layers.shard.holds_head
        compared = stored and vocabulary.tied and not (tensors[head].quantized or tensors[table].quantized)
        plans = []
        if layers.shard.holds_table:
            plans.append(self._plan(vocabulary.table, scheme.vocabulary, head if compared else None))
        if stored and not compared:
            plans.append(self._plan(vocabulary.head, scheme.vocabulary))
        plans += [self._plan(linear, scheme.precision(linear.name, linear.precise)) for linear in layers.linears]

        vectors = {vector.name: self._span(vector.axis) for vector in layers.vectors}
        for linear in filter(self._takes_bias, layers.linears):
            vectors |= {f"{name}.bias": self._span(axis) for name, axis in linear.outputs.items()}
        vector_bytes = sum(self._checkpoint.cost(name, rows, range(1)) for name, rows in vectors.items())
        total = vector_bytes + _cost(plans)
        self._progress.enter("loading", total if filled else 0, total)
        self._vectors = dict(zip(vectors, self._pool.map(self._read_vector, vectors.items()), strict=True))
        self._progress.done += 0 if filled else vector_bytes
        for vector in layers.vectors:
            vector.weight = self._vectors[vector.name]

        self._fill(plans)
        if head in self._differing:
            plans.append(self._plan(vocabulary.head, scheme.vocabulary))
            self._progress.total += _cost(plans[-1:])
            self._progress.done += _cost(plans[-1:]) if filled else 0
            self._fill(plans[-1:])
        elif layers.shard.holds_head and not any(plan.linear is vocabulary.head for plan in plans):
            vocabulary.head.matrix = vocabulary.table.matrix
        computed = self._pool.map(lambda each: each.compute(self._backend, self._dtype), layers.derived)
        for derived, weight in zip(layers.derived, computed, strict=True):
            derived.matrix = self._backend.pack(weight)
        self._progress.report()
        matrices = [*(plan.linear.matrix for plan in plans), *(each.matrix for each in layers.derived)]
        return sum(each.weight.nbytes for each in layers.vectors) + sum(matrix.nbytes for matrix in matrices)

    def _takes_bias(self, linear: Linear) -> bool:
        """Returns whether this rank holds the bias. If the results are all-reduced, only rank 0 adds it."""
        return linear.biased and (not (linear.inputs.is_cut or linear.partial) or self._layers.shard.rank == 0)

    def _read_vector(self, item: tuple[str, range]) -> Tensor:
        name, rows = item
        if not rows:
            return torch.empty(0, *self._checkpoint.tensors[name].shape[1:])
        return self._checkpoint.read(name, rows).to(torch.float32, copy=True)

    def _plan(self, linear: Linear, precision: Precision | None, tied_head: str | None = None) -> MatrixPlan:
        checkpoint, columns, runs, first = self._checkpoint, self._span(linear.inputs), [], 0
        precision = None if checkpoint.scheme else precision
        if precision and columns:
            # Groups belong to the whole tensor, so one that two ranks share is read and quantized whole.
            group, size = precision.group, linear.inputs.size
            columns = range(columns.start - columns.start % group, min(columns.stop + -columns.stop % group, size))
        for module, axis in linear.outputs.items():
            name, span = f"{module}.weight", self._span(axis)
            for rows in checkpoint.runs(name, span, columns):
                cost = sum(checkpoint.cost(each, rows, columns) for each in (name, tied_head) if each)
                runs.append(RowRun(name, rows, columns, first + rows.start - span.start, cost, tied_head))
            first += len(span)
        return MatrixPlan(linear, precision, runs)

    def _fill(self, plans: list[MatrixPlan]) -> None:
        """Reads and packs the planned matrices, and notes the tied heads that differ from them."""
        if self._filled:
            for plan in plans:
                plan.linear.matrix = self._begin(plan).finish(self._backend)
            return

        def tasks() -> Iterator[Task]:
            for plan in plans:
                builder = self._begin(plan)
                yield from ((plan, builder, run) for run in [*plan.runs, None])

        def work(task: Task) -> tuple[Task, bool]:
            plan, builder, run = task
            return task, run is None or self._put(plan, builder, run)

        for (plan, builder, run), same in self._pool.map(work, tasks()):
            if run is None:
                plan.linear.matrix = builder.finish(self._backend)
                if stack := self._stacks.get(plan.linear.name):  # now, so that few experts are ever held twice
                    self._backend.stack([linear.matrix for linear in stack])
                continue
            self._progress.done += run.cost
            if run.tied_head and not same:
                self._differing.add(run.tied_head)

    def _begin(self, plan: MatrixPlan) -> MatrixBuilder:
        linear = plan.linear
        modules = [(len(self._span(axis)), self._form(plan, name)) for name, axis in linear.outputs.items()]
        bias = torch.cat([self._vectors[f"{n}.bias"] for n in linear.outputs]) if self._takes_bias(linear) else None
        return MatrixBuilder(modules, bias, self._arena)

    def _form(self, plan: MatrixPlan, module: str) -> Form:
        """Returns the form in which this rank holds its columns of a module."""
        own, stored = self._span(plan.linear.inputs), self._checkpoint.tensors[f"{module}.weight"]
        if stored.quantized:
            return stored.quantized.form().columns(own.start, own.stop)
        if not (precision := plan.precision):
            return torch.empty(0, len(own), dtype=self._dtype)
        values = torch.empty(0, stored.shape[1], dtype=FP8 if precision.floating else torch.int8)
        scales = torch.empty(0, -(-stored.shape[1] // precision.group), dtype=torch.float16)
        return Quantized(values, scales, precision.bits, precision.group).columns(own.start, own.stop)

    def _put(self, plan: MatrixPlan, builder: MatrixBuilder, run: RowRun) -> bool:
        """Reads, quantizes and packs one run of rows. Returns False if it differs from the tied head's rows."""
        precision, checkpoint = plan.precision, self._checkpoint
        if quantized := checkpoint.tensors[run.name].quantized:
            builder.put(run.first, quantized.read(run.rows, run.columns))
            return True
        stored = checkpoint.read(run.name, run.rows, run.columns)
        if precision:
            whole = Quantizer()(stored, precision.bits, precision.group, precision.floating)
            own = self._span(plan.linear.inputs)
            builder.put(run.first, whole.columns(own.start - run.columns.start, own.stop - run.columns.start))
        else:
            builder.put(run.first, stored.to(self._dtype))
        tied_head = checkpoint.read(run.tied_head, run.rows, run.columns) if run.tied_head else None
        return tied_head is None or (tied_head.dtype == stored.dtype and torch.equal(tied_head, stored))


def _cost(plans: list[MatrixPlan]) -> int:
    return sum(run.cost for plan in plans for run in plan.runs)


def _tensors(weight: Form) -> tuple[Tensor, ...]:
    return (weight.values, *weight.planes.values()) if isinstance(weight, Quantized) else (weight,)


def _alike(one: Form, other: Form) -> bool:
    """Returns whether two forms are so alike that their rows can share one part of a matrix."""
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return type(one) is type(other)

    def traits(form: Quantized) -> object:
        planes = {name: (plane.dtype, plane.shape) for name, plane in form.planes.items()}
        return form.values.dtype, form.bits, form.levels, form.group, form.offset, planes, form.index is None

    return traits(one) == traits(other) and (one.index is None or torch.equal(one.index, cast(Tensor, other.index)))
