"""Runs the reference back end on a GPU that is too old for the kernels, op by op, and waits for every step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels.cuda.offloader import WeightOffloader
from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.kv8 import vector_width
from shardline_kernels.latent import LatentNorm, Rotation
from shardline_kernels.ops import Batch, Experts, Forward, KvColumns, Limits, QkNorms, Weight, first_seen
from shardline_kernels.quantized import Quantized, Stack
from shardline_kernels.recurrent import DeltaRule, Ssm
from shardline_kernels.reference import EagerPass, PlainMatrix, ReferenceBackend, ReferenceOps, read_kv
from shardline_kernels.sampling import SampleSpec

WIDENED_WEIGHTS = 1 << 25  # of a quantized matrix at a time
KEYS_AT_ONCE = 4096  # that attention copies to float32
SCORES_AT_ONCE = 1 << 24  # over all heads


@dataclass(eq=False)
class FallbackMatrix(PlainMatrix):
    """A matrix whose 4-bit values are held two to a byte, with the even column in the low half."""

    inputs: int

    @classmethod
    def of(cls, matrix: PlainMatrix) -> "FallbackMatrix":
        def halve(part: Tensor | Quantized) -> Tensor | Quantized:
            if isinstance(part, Tensor) or part.bits != 4:
                return part
            values = functional.pad(part.values, (0, part.shape[1] % 2))
            return replace(part, values=values[:, 0::2] & 15 | values[:, 1::2] << 4)

        weight = matrix.weight
        halved = Stack(tuple(map(halve, weight.parts))) if isinstance(weight, Stack) else halve(weight)
        return cls(halved, matrix.bias, weight.shape[1])

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.weight.shape[0], self.inputs))

    @property
    def parts(self) -> tuple[Tensor | Quantized, ...]:
        return self.weight.parts if isinstance(self.weight, Stack) else (self.weight,)

    def replace_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        parts = tuple(change(part) if isinstance(part, Tensor) else part.map(change) for part in self.parts)
        self.weight = Stack(parts) if isinstance(self.weight, Stack) else parts[0]
        self.bias = None if self.bias is None else change(self.bias)

    def take(self, part: Tensor | Quantized, rows: slice | Tensor = slice(None)) -> Tensor | Quantized:
        """Returns some rows of one of the parts, with 4-bit values unpacked."""
        if isinstance(part, Tensor):
            return part[rows]
        part = part.rows(rows)
        if part.bits != 4:
            return part
        values = torch.stack([part.values << 4, part.values], dim=2).flatten(1) >> 4
        return replace(part, values=values[:, : self.inputs].contiguous())

    def widen(self, rows: slice | Tensor = slice(None)) -> Tensor:
        [part] = self.parts  # only an embedding is widened
        return PlainMatrix(self.take(part, rows), None).widen()


class FallbackOps(ReferenceOps):
    """Runs matmuls in the model's dtype, for the tensor cores, and everything else in float32."""

    def __init__(self, batch: Batch, offloader: WeightOffloader, dtype: torch.dtype) -> None:
        super().__init__(batch, offloader.device.place)
        self._copy_of, self._dtype = offloader.copy_of, dtype

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return super().add_norm(x, residual, self._copy_of(weight), eps)

    def add_layer_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        return super().add_layer_norm(x, residual, self._copy_of(weight), self._any_copy_of(bias), eps)

    def add_table_rows(self, x: Tensor, table: Tensor, column: int) -> None:
        super().add_table_rows(x, self._copy_of(table), column)

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        return _multiply(x.to(self._dtype), matrix)

    def logits(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        """Multiplies a small matrix in float32, because it may be an MoE router, whose scores are often close."""
        return _multiply(x if matrix.shape.numel() <= WIDENED_WEIGHTS else x.to(self._dtype), matrix)

    def scale_by_position(self, x: Tensor, factors: Tensor) -> None:
        super().scale_by_position(x, self._copy_of(factors))

    def store_kv(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: Tensor,
        norms: QkNorms | None = None,
        interleaved: bool = False,
        kv: KvColumns = "both",
        windowed: bool = False,
        axes: Tensor | None = None,
    ) -> Tensor:
        norms, axes = norms and norms.map(self._copy_of), self._any_copy_of(axes)
        return super().store_kv(qkv, self._copy_of(rope), cache, norms, interleaved, kv, windowed, axes)

    def rotate_heads(self, x: Tensor, heads: int, rotation: Rotation) -> None:
        super().rotate_heads(x, heads, rotation.map(self._copy_of))

    def store_latent(self, x: Tensor, first: int, norm: LatentNorm, rotation: Rotation, cache: Tensor) -> None:
        super().store_latent(x, first, norm.map(self._copy_of), rotation, cache)  # it rotates through `rotate_heads`

    def causal_conv(self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor) -> Tensor:
        return super().causal_conv(x, self._copy_of(weight), self._any_copy_of(bias), silu, state)

    def gated_delta(self, qkv: Tensor, gates: Tensor, rule: DeltaRule, state: Tensor) -> Tensor:
        return super().gated_delta(qkv, gates, rule.map(self._copy_of), state)

    def selective_scan(self, xbc: Tensor, steps: Tensor, ssm: Ssm, state: Tensor) -> Tensor:
        return super().selective_scan(xbc, steps, ssm.map(self._copy_of), state)

    def group_norm(self, x: Tensor, weight: Tensor, size: int, eps: float) -> None:
        super().group_norm(x, self._copy_of(weight), size, eps)

    def experts(self, x: Tensor, scores: Tensor, moe: Experts, shared: Tensor | None) -> Tensor:
        bias, gains = map(self._any_copy_of, (moe.rule.bias, moe.rule.gains))
        return super().experts(x, scores, moe._replace(rule=moe.rule._replace(bias=bias, gains=gains)), shared)

    def qk_norm(self, qkv: Tensor, squares: Tensor, norms: QkNorms, counts: tuple[int, int]) -> None:
        super().qk_norm(qkv, squares, norms.map(self._copy_of), counts)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        scale: float,
        window: int = 0,
        chunked: bool = False,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
        bidirectional: bool = False,
        ahead: int = 0,
    ) -> Tensor:
        """Attends piecewise, so that unlike the reference it takes the same memory for any length of context."""
        out, sinks = torch.empty_like(q), self._any_copy_of(sinks)
        horizons = self._last_seen(bidirectional, ahead)
        runs = zip(self._slots[window > 0], self._runs, self._lengths, strict=True)
        for slots, run, length in runs if q.numel() else ():
            step = max(SCORES_AT_ONCE // (q.shape[1] // vector_width(cache) * min(length, KEYS_AT_ONCE)), 1)
            for first in range(run.start, run.stop, step):
                rows = slice(first, min(first + step, run.stop))
                seen = slots[: length if bidirectional else length - (run.stop - rows.stop)]
                position = length - (run.stop - first)
                out[rows] = _attend(
                    q[rows] * scale, cache, seen, position, horizons[rows], window, chunked, softcap, sinks
                )
        return out

    def _any_copy_of(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self._copy_of(tensor)


def _attend(
    q: Tensor,
    cache: Tensor,
    slots: Tensor,
    position: int,
    horizons: Tensor,
    window: int,
    chunked: bool,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Attends the tokens from `position` on, q [rows, heads * head_dim], with an online softmax over runs of keys."""
    rows, kv_heads, head_dim, length = len(q), cache.shape[2], vector_width(cache), len(slots)
    queries = q.view(rows, kv_heads, -1, head_dim).transpose(0, 1)  # [kv_heads, rows, group, head_dim]
    positions = torch.arange(position, position + rows, device=q.device)[:, None, None]
    ahead = horizons[:, None, None] - positions
    largest = torch.full_like(queries[..., :1], -1e30)  # -inf would make NaN when subtracted from itself
    weight, mixed = torch.zeros_like(largest), torch.zeros_like(queries)
    if sinks is not None:
        largest, weight = sinks.view(kv_heads, 1, -1, 1).expand_as(largest), weight + 1
    reach = positions % window + 1 if chunked else window or length
    for first in range(first_seen(position, window, chunked), length, KEYS_AT_ONCE):
        k, v = read_kv(cache, slots[first : first + KEYS_AT_ONCE])
        # A weight of zero would not hide a later token's NaN, so it goes into the key, whose score is masked.
        broken = v.isnan().any(-1, keepdim=True)
        k, v = k.masked_fill_(broken, math.nan), v.masked_fill_(broken, 0)
        age = positions - torch.arange(first, first + k.shape[1], device=q.device)
        scores = torch.einsum("hrgd,hkd->hrgk", queries, k)
        if softcap:
            scores.div_(softcap).tanh_().mul_(softcap)
        scores.masked_fill_((age < -ahead) | (age >= reach), -math.inf)
        raised = torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, decay = scores.sub_(raised).exp_(), (largest - raised).exp()
        largest, weight = raised, weight * decay + weights.sum(-1, keepdim=True)
        mixed = mixed * decay + torch.einsum("hrgk,hkd->hrgd", weights, v)
    return (mixed / weight).transpose(0, 1).flatten(1)


def _multiply(x: Tensor, matrix: PlainMatrix) -> Tensor:
    assert isinstance(matrix, FallbackMatrix)
    results = []
    for part in matrix.parts:
        outputs = max(part.shape[0], 1)
        run = outputs if isinstance(part, Tensor) else max(WIDENED_WEIGHTS // max(x.shape[1], 1), 1)
        for rows in (matrix.take(part, slice(first, first + run)) for first in range(0, outputs, run)):
            results.append(functional.linear(x, _in_dtype(rows, x.dtype)))
    out = torch.cat(results, dim=1).float()
    return out if matrix.bias is None else out + matrix.bias


def _in_dtype(weight: Tensor | Quantized, dtype: torch.dtype) -> Tensor:
    """Dequantizes a weight. Our own integer schemes skip the float32 copy, since one multiply gives the same bits."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    simple = len(weight.planes) == 1 and weight.index is None and weight.values.dtype == torch.int8
    if not simple or weight.levels or weight.scales.dtype != dtype or weight.offset or weight.shape[1] % weight.group:
        return weight.dequantize().to(dtype)
    return (weight.values.reshape(*weight.scales.shape, weight.group) * weight.scales[..., None]).flatten(1)


@dataclass(frozen=True)
class FallbackPass(EagerPass):
    """Runs a step eagerly, and under TP waits for it, so that a broken group is noticed."""

    offloader: WeightOffloader
    dtype: torch.dtype
    group: DistributedGroup | None

    def __call__(self, batch: Batch) -> Tensor:
        out = self.forward(FallbackOps(batch, self.offloader, self.dtype))
        if self.group:
            self.offloader.device.download([])()
            self.group.check()
        return out


class FallbackBackend(ReferenceBackend):
    """The reference back end, with its weights and caches on a GPU."""

    def __init__(self, offloader: WeightOffloader, dtype: torch.dtype, group: DistributedGroup | None) -> None:
        super().__init__(offloader.device.place)
        self._offloader, self._dtype, self._group = offloader, dtype, group

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PlainMatrix:
        return self._offloader.hold(FallbackMatrix.of(super().pack(weight, bias)))

    def stack(self, matrices: Sequence[Any]) -> None:
        self._offloader.stack(matrices)

    def unpack(self, matrix: PlainMatrix) -> tuple[Weight, Tensor | None]:
        assert isinstance(matrix, FallbackMatrix)
        parts = tuple(matrix.take(part.to("cpu")) for part in matrix.parts)
        return super().unpack(PlainMatrix(Stack(parts) if isinstance(matrix.weight, Stack) else parts[0], matrix.bias))

    def record(self, forward: Forward, limits: Limits) -> FallbackPass:
        self._offloader.settle()
        return FallbackPass(forward, self._offloader, self._dtype, self._group)

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> list[int]:
        return super().sample(logits.to(self._device), specs)
