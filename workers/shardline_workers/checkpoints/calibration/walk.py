"""Runs the calibration text through a whole model once, and quantizes and saves each matrix as its inputs arrive.

The pass is the model's own, over the reference ops, so every family is calibrated with no code of its own. It holds
one matrix, its inputs and one layer's KV at a time. It is never sharded, so the values are the same at every TP size.
"""

import contextlib
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from shardline_core.errors import SetupError
from shardline_core.storage.pool import Pool
from shardline_kernels.calibrated import Map, quantize_calibrated, second_moments
from shardline_kernels.ops import BLOCK_TOKENS, Batch, Experts, Weight
from shardline_kernels.quantized import Quantized
from shardline_kernels.quantizer import Quantizer
from shardline_kernels.reference import ReferenceBackend, ReferenceOps, route
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.checkpoints.opening import open_checkpoint
from shardline_workers.checkpoints.probes import Probe, install_probes
from shardline_workers.checkpoints.saves.local_weights import linear_slices, own_linears
from shardline_workers.checkpoints.saves.target import SaveRequest, ShardRecord
from shardline_workers.checkpoints.saves.writer import ShardWriter, shard_writer
from shardline_workers.checkpoints.schemes import Precision, Scheme
from shardline_workers.checkpoints.tower import read_tower
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.kv_cache.spec import CacheBlocks
from shardline_workers.models.decoder import build_model
from shardline_workers.models.layers import Layers, Linear
from shardline_workers.models.sharding import Shard

EXPERT_TOKENS = 512  # the fewest that an expert is calibrated on
PIECE_TOKENS = 1024  # that one thread multiplies


def calibrate_into(
    request: SaveRequest, weights: Weights, sequences: Sequence[list[int]], run: Map, on_progress: OnProgress
) -> tuple[ShardRecord, Scheme]:
    """Writes the calibrated model as a save's only shard. Returns its record, and the scheme for its manifest."""
    batch = _batch(sequences)
    model = build_model(Shard(weights.architecture), None, max(map(len, sequences)))
    layers = model.layers
    with contextlib.ExitStack() as cleanup, torch.no_grad():
        checkpoint = open_checkpoint(
            weights.source, layers, cleanup, lambda done, total: on_progress("downloading", done, total)
        )
        install_probes(layers, checkpoint)
        layers.tower = read_tower(checkpoint, weights, 0, cleanup.enter_context(Pool(1)))
        _allocate_caches(layers, int(batch.tables.max()) + 1)
        writer = cleanup.enter_context(shard_writer(request, layers, True, lambda: None))
        saver = MatrixSaver(weights, layers, writer, on_progress)
        model(CalibratingOps(batch, saver, layers.vocabulary.head.matrix, run))
        saver.save_the_rest()
    return ShardRecord(rank=0, files=writer.files, tensors=writer.tensors, shared_heads={}), saver.scheme


def _batch(sequences: Sequence[list[int]]) -> Batch:
    lengths = list(map(len, sequences))
    blocks = -(-max(lengths) // BLOCK_TOKENS)
    counts = [-(-length // BLOCK_TOKENS) for length in lengths]
    tables = np.zeros((len(sequences), blocks), np.int32)
    for table, count, end in zip(tables, counts, accumulate(counts), strict=True):
        table[:count] = range(end - count, end)
    tokens, positions = np.concatenate(sequences), np.concatenate(list(map(np.arange, lengths)))
    parts = (tokens, positions, np.cumsum([0, *lengths]), tables, np.arange(len(tokens)))
    return Batch.plain(*(part.astype(np.int32) for part in parts))


def _allocate_caches(layers: Layers, blocks: int) -> None:
    """Lets the layers take turns with one cache of each kind, unless some read an earlier layer's KV."""
    backend = ReferenceBackend()
    if any(each.kv_source is not None for each in layers.shard.architecture.attentions):
        layers.allocate_caches(backend, CacheBlocks(blocks), torch.float32)
        return
    kinds = {layer.spec for layer in layers.caches}
    caches = {spec: spec.allocate(backend, CacheBlocks(blocks), torch.float32) for spec in kinds}
    for layer in layers.caches:
        layer.cache = caches[layer.spec]


class MatrixSaver:
    """Quantizes each matrix as the scheme says, and writes it once."""

    def __init__(self, weights: Weights, layers: Layers, writer: ShardWriter, on_progress: OnProgress) -> None:
        self._weights, self._layers, self._writer, self._on_progress = weights, layers, writer, on_progress
        self.waiting: dict[Any, Linear] = {linear.matrix: linear for linear in own_linears(layers)}  # by their probes
        self._narrow = {probe for probe in self.waiting if (own := self._precision(probe.linear)) and own.bits == 4}
        self._done, self._total = 0, sum(probe.size for probe in self._narrow)

    def needs_inputs(self, probe: Probe) -> bool:
        return probe in self._narrow and probe in self.waiting

    def calibrate(self, probe: Probe, weight: Tensor, x: Tensor, run: Map = map) -> Quantized:
        """Quantizes a matrix that `needs_inputs`. Any thread may call it."""
        moments, precision = second_moments(x, run), self._precision(probe.linear)
        if not (moments.diagonal().isfinite().all() and weight.isfinite().all()):
            raise SetupError(
                f"{probe.checkpoint.what} cannot be calibrated: {probe.linear.name} or its input holds infinity or NaN."
            )
        assert precision
        return quantize_calibrated(weight, moments, len(x), precision.group, run)

    def save(self, probe: Probe, weight: Weight) -> None:
        backend, linear = ReferenceBackend(), self.waiting.pop(probe)
        linear.matrix = backend.pack(weight, probe.bias())
        for part in linear_slices(linear, self._layers.shard, backend):
            self._writer.add(part)
        linear.matrix = probe
        self._done += probe.size * (probe in self._narrow)
        self.report()

    def report(self) -> None:
        self._on_progress("calibrating", self._done, self._total)

    def save_the_rest(self) -> None:
        """Saves the matrices that have 8 bits or more, and those that the pass never reaches, such as an MTP head."""
        for probe in list(self.waiting):
            if precision := self._precision(probe.linear):
                self.save(probe, Quantizer()(probe.read(), precision.bits, precision.group))
            else:
                self.save(probe, probe.read().to(getattr(torch, self._weights.dtype)))

    @property
    def scheme(self) -> Scheme:
        """Describes the result as an imported scheme, under which each saved matrix gives its own form."""
        asked = self._weights.scheme
        assert asked.layers and asked.vocabulary
        sizes = [
            (linear.matrix.size, precision.bytes_per_weight)  # type: ignore[attr-defined]
            for linear in self._layers.linears
            if not linear.lookup and (precision := self._precision(linear))
        ]
        average = sum(size * each for size, each in sizes) / sum(size for size, _ in sizes)
        vocabulary = replace(asked.vocabulary, average=asked.vocabulary.bytes_per_weight)
        return Scheme(asked.name, replace(asked.layers, average=average), vocabulary, imported=True, calibrated=True)

    def _precision(self, linear: Linear) -> Precision | None:
        scheme, vocabulary = self._weights.scheme, self._layers.vocabulary
        is_vocabulary = linear is vocabulary.table or linear is vocabulary.head
        return scheme.vocabulary if is_vocabulary else scheme.precision(linear.name, linear.precise)


class CalibratingOps(ReferenceOps):
    """Hands each matmul's input to the saver. The pass itself goes on with the weights as they were."""

    def __init__(self, batch: Batch, saver: MatrixSaver, head: object, run: Map) -> None:
        super().__init__(batch)
        self._saver, self._head, self._run = saver, head, run

    def embed(self, table: Any, first_token: int) -> Tensor:
        return table.read()[self._tokens].float()  # type: ignore[no-any-return]

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        self._saver.report()  # which is also where a cancel takes effect
        if matrix is self._head:
            return x[:, :0]
        weight, bias = matrix.read().float(), matrix.bias()
        if self._saver.needs_inputs(matrix):
            self._saver.save(matrix, self._saver.calibrate(matrix, weight, x, self._run))
        out = x.new_empty(len(x), len(weight))
        pieces = zip(x.split(PIECE_TOKENS), out.split(PIECE_TOKENS), strict=True)
        list(self._run(lambda piece: torch.mm(piece[0], weight.T, out=piece[1]), pieces))
        return out if bias is None else out.add_(bias)

    def experts(self, x: Tensor, scores: Tensor, moe: Experts, shared: Tensor | None) -> Tensor:
        """Calibrates every expert. One that few tokens choose also takes the tokens that came nearest to it."""
        own = scores[:, : len(moe.experts)]
        picks, nearness = route(own, moe)[0], own - own.mean(1, keepdim=True)

        def calibrate(index: int) -> list[tuple[Probe, Quantized]]:
            chose = (picks == index).any(1)
            ranked = nearness[:, index].masked_fill(chose, torch.inf).argsort(descending=True, stable=True)
            return self._calibrate_expert(x[ranked[: max(int(chose.sum()), EXPERT_TOKENS)]], moe, *moe.experts[index])

        for results in self._run(calibrate, range(len(moe.experts))):
            for probe, weight in results:
                self._saver.save(probe, weight)
        return super().experts(x, scores, moe, shared)

    def _calibrate_expert(self, x: Tensor, moe: Experts, gate_up: Any, down: Any) -> list[tuple[Probe, Quantized]]:
        weight, saver = gate_up.read().float(), self._saver
        results = [(gate_up, saver.calibrate(gate_up, weight, x))] if saver.needs_inputs(gate_up) else []
        if saver.needs_inputs(down):
            inner = self.act_and_mul(torch.nn.functional.linear(x, weight, gate_up.bias()), moe.activation)
            results.append((down, saver.calibrate(down, down.read().float(), inner)))
        return results
