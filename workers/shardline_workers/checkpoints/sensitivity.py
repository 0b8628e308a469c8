"""Implements `--quantize auto`, by measuring how much holding each matrix at 4 bits would change the predictions.

One forward and one backward pass over some text give every answer. With g the gradient of the log-likelihood of tokens
drawn from the model itself, and e the error that rounding adds to a matrix's output, the KL divergence is about half
the mean of (g . e)^2 over positions. Weights are read from the checkpoint as they are needed, so few are held at once.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from shardline_kernels.ops import Batch
from shardline_kernels.quantizer import Quantizer
from shardline_kernels.reference import ReferenceBackend, ReferenceOps
from shardline_workers.checkpoints.opening import open_checkpoint
from shardline_workers.checkpoints.probes import Probe, install_probes
from shardline_workers.checkpoints.schemes import AUTO, INT4, INT8, Scheme
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.kv_cache.spec import CacheBlocks
from shardline_workers.models.decoder import build_model
from shardline_workers.models.sharding import Shard

WORTHWHILE_SPEEDUP = 1.1


class Sensitivity(NamedTuple):
    """Estimates the KL divergence that holding one matrix at 4 bits would cause."""

    name: str
    weights: int
    divergence: float


def choose_scheme(matrices: list[Sensitivity], int4_speedup: float, spare_bytes: int) -> Scheme:
    """Chooses the matrices to hold in int8. `spare_bytes` is the memory left once all layers are in int4-32.

    A matrix goes to int8 if its share of the error is above its share of the weights. So does every other, if int4 is
    hardly faster on this machine. The most sensitive for their size go first, for as long as the memory lasts.
    """
    average = sum(matrix.divergence for matrix in matrices) / sum(matrix.weights for matrix in matrices)
    wider = set()
    for matrix in sorted(matrices, key=lambda matrix: -matrix.divergence / matrix.weights):
        extra = matrix.weights * (INT8.bytes_per_weight - INT4.bytes_per_weight)
        if extra <= spare_bytes and (matrix.divergence > average * matrix.weights or int4_speedup < WORTHWHILE_SPEEDUP):
            wider.add(matrix.name)
            spare_bytes -= int(extra)
    return Scheme(AUTO.name, INT4, INT8, {matrix.name: matrix.weights for matrix in matrices if matrix.name in wider})


class ProbedMatmul(torch.autograd.Function):
    """Multiplies by a probe's matrix. Its backward pass measures the effect of rounding that matrix."""

    @staticmethod
    def forward(context: Any, x: Tensor, probe: Probe, ops: "ProbingOps") -> Tensor:
        context.x, context.probe, context.ops = x.clone(), probe, ops  # x may be the residual, which changes in place
        return torch.nn.functional.linear(x, probe.read().float(), probe.bias())

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        x, probe, ops, weight = context.x, context.probe, context.ops, context.probe.read().float()
        passed = gradients[0] @ weight
        if probe in ops.divergences:
            error = gradients[0] @ ops.quantize(weight, INT4.bits, INT4.group).dequantize() - passed
            ops.divergences[probe] = float((error * x).sum(-1).square().sum() / 2)
        return passed, None, None


class ProbingOps(ReferenceOps):
    """Makes the reference ops differentiable, and runs their matmuls through the probes."""

    def __init__(self, batch: Batch, measured: list[Probe], threads: int) -> None:
        super().__init__(batch)
        self.quantize = Quantizer(threads)
        self.divergences = dict.fromkeys(measured, 0.0)  # each is summed over the positions that reach its matrix

    def embed(self, table: Any, first_token: int) -> Tensor:
        return table.read()[self._tokens].float().requires_grad_().clone()  # type: ignore[no-any-return]

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return super().add_norm(None, residual.clone(), weight, eps)  # the backward pass needs it as it is now

    def qk_squares(self, qkv: Tensor, queries: int, keys: int) -> Tensor:
        return super().qk_squares(qkv.clone(), queries, keys)

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        return ProbedMatmul.apply(x, matrix, self)  # type: ignore[no-untyped-call, no-any-return]


def measure_sensitivity(weights: Weights, tokens: list[int], threads: int) -> list[Sensitivity]:
    """Measures the sensitivity of each of the layers' matrices, in order, over some tokens of text."""
    model = build_model(Shard(replace(weights.architecture, mtp_layers=())), None, len(tokens))
    with contextlib.ExitStack() as cleanup:
        probes = install_probes(model.layers, open_checkpoint(weights.source, model.layers, cleanup))
        measured = [each for each in probes if AUTO.precision(each.linear.name, each.linear.precise) == INT4]
        ops = ProbingOps(batch := Batch.alone(tokens), measured, threads)
        model.layers.allocate_caches(ReferenceBackend(), CacheBlocks(batch.tables.size), torch.float32)
        logprobs = model(ops).log_softmax(-1)
        noise = torch.empty_like(logprobs).exponential_(generator=torch.Generator().manual_seed(0))
        logprobs.gather(-1, (logprobs - noise.log()).argmax(-1, keepdim=True)).sum().backward()
    return [Sensitivity(probe.linear.name, probe.size, total / len(tokens)) for probe, total in ops.divergences.items()]
