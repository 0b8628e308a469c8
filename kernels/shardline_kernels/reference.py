"""The reference back end runs every op in plain torch, with float32 activations, as the oracle for the others."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels import kv8
from shardline_kernels.latent_reference import LatentReference
from shardline_kernels.ops import (
    ABSENT,
    BLOCK_TOKENS,
    UNGATED,
    Activation,
    Backend,
    Batch,
    ClampedSwiglu,
    Experts,
    Forward,
    Group,
    Indices,
    KvColumns,
    Limits,
    LowRank,
    QkNorms,
    Recording,
    TokenRows,
    Weight,
    first_seen,
)
from shardline_kernels.quantized import Quantized, Stack
from shardline_kernels.recurrent_reference import RecurrentReference
from shardline_kernels.sampling import HostSampler, SampleSpec

CPU = torch.device("cpu")
MAX_PAIRS = 1 << 22  # query-key pairs whose scores are held at a time
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "ungated_gelu": functional.gelu,
    "ungated_gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "ungated_relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}


@dataclass(eq=False)
class PlainMatrix:
    """A weight and its bias as they were given. A quantized weight is dequantized at every use."""

    weight: Weight
    bias: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.weight, self.bias) if part is not None)

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    def widen(self, rows: slice | Tensor = slice(None)) -> Tensor:
        if isinstance(self.weight, Stack):
            return self.weight.dequantize()[rows]
        return self.weight.rows(rows).dequantize() if isinstance(self.weight, Quantized) else self.weight[rows].float()


class ReferenceOps(RecurrentReference, LatentReference):
    """Runs the ops eagerly over one batch. A cache is [2, slots, kv_heads, head_dim]: keys, then values."""

    def __init__(self, batch: Batch, device: torch.device = CPU) -> None:
        super().__init__(batch)

        def indices(part: Indices | None, default: Indices | None = None) -> Tensor:
            return torch.tensor(default if part is None else part, device=device).long()

        self._batch = batch
        self._tokens, self._positions, self._logit_rows = map(
            indices, (batch.tokens, batch.positions, batch.logit_rows)
        )
        self._rope_positions = indices(batch.rope_positions, batch.positions[:, None].repeat(3, 1))
        self._horizons = indices(batch.horizons, batch.positions)
        self._table_rows = indices(batch.table_rows, np.zeros((len(batch.tokens), 2), np.int32))
        counts = indices(batch.starts).diff()
        self._row_adapters = indices(batch.adapters).repeat_interleave(counts)
        self._rotations = indices(batch.rotations).repeat_interleave(counts)
        self._adapters = self._row_adapters
        self._runs = [slice(*run) for run in pairwise(batch.starts.tolist())]
        self._lengths = (batch.positions[batch.starts[1:] - 1] + 1).tolist()
        offsets = torch.arange(BLOCK_TOKENS, device=device)
        tables = indices(batch.tables), indices(batch.window_tables, batch.tables)
        slots = [(each[:, :, None] * BLOCK_TOKENS + offsets).flatten(1) for each in tables]
        self._slots = {False: slots[0], True: slots[1]}  # of each position, by whether a layer has a window

    def embed(self, table: PlainMatrix, first_token: int) -> Tensor:
        index = self._tokens - first_token
        held = (index >= 0) & (index < table.shape[0])
        out = torch.zeros(len(index), table.shape[1], device=index.device)
        out[held] = table.widen(index[held])
        return out

    def receive(self, columns: range, width: int) -> Tensor:
        out = torch.zeros(len(self._tokens), width, device=self._tokens.device)
        if (activations := self._batch.activations) is not None:
            out[:, columns.start : columns.stop] = torch.from_numpy(activations.view(np.float32))
        return out

    def embed_images(self, x: Tensor, level: int) -> None:
        rows, embeddings, hidden = self._batch.image_rows, self._batch.image_embeddings, x.shape[1]
        if rows is None or embeddings is None or not len(rows):
            return
        index = torch.tensor(rows, device=x.device).long()
        own = torch.tensor(embeddings[:, level * hidden : (level + 1) * hidden], device=x.device)
        x[index] = (x[index] + own if level else own).to(x.dtype)

    def add_table_rows(self, x: Tensor, table: Tensor, column: int) -> None:
        x += table[self._table_rows[:, column]]

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return _normalize(residual, weight, eps)

    def add_layer_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> Tensor:
        if x is not None:
            residual += x
        return functional.layer_norm(residual, weight.shape, weight, bias, eps)

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        return functional.linear(x, matrix.widen(), matrix.bias)

    def logits(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        return self.linear(x, matrix)

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def scale_by_position(self, x: Tensor, factors: Tensor) -> None:
        x *= factors[self._positions, None]

    def softcap(self, x: Tensor, cap: float) -> None:
        x.copy_(torch.where(x == ABSENT, ABSENT, cap * torch.tanh(x / cap)))

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone()

    def concat(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.hstack([left, right])

    def add(self, x: Tensor, residual: Tensor) -> None:
        residual += x

    def qk_squares(self, qkv: Tensor, queries: int, keys: int) -> Tensor:
        return torch.stack([part.sum(-1) for part in qkv[:, : queries + keys].square().split([queries, keys], 1)], 1)

    def qk_norm(self, qkv: Tensor, squares: Tensor, norms: QkNorms, counts: tuple[int, int]) -> None:
        query, key = (torch.rsqrt(squares[:, i, None] / count + norms.eps) for i, count in enumerate(counts))
        factors = torch.hstack([query * norms.query, key * norms.key])
        qkv[:, : factors.shape[1]] *= factors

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
        kv_heads, head_dim = cache.shape[2], kv8.vector_width(cache)
        keys, values = kv_heads * (kv != "none"), kv_heads * (kv == "both")
        heads = qkv.shape[1] // head_dim - keys - values
        q, k, v = qkv.view(len(qkv), heads + keys + values, head_dim).split([heads, keys, values], dim=1)
        v = v if kv == "both" else k
        if norms:
            q, k = _normalize(q, norms.query, norms.eps), _normalize(k, norms.key, norms.eps)
            v = _normalize(v, 1.0, norms.eps) if norms.values else v
        angles = self._angles(rope, axes)[:, None]
        q, k = _rotate(q, angles, interleaved), _rotate(k, angles, interleaved)
        if kv8.scale_bytes(cache.dtype):
            q, k = kv8.hadamard(q), kv8.hadamard(k)
        if kv == "none":
            return torch.flatten(q, 1)
        runs = zip(self._slots[windowed], self._runs, strict=True)
        slots = torch.cat([slots[self._positions[run]] for slots, run in runs])
        kv8.write(cache.transpose(0, 1), slots, torch.stack([k, v], 1))
        return torch.flatten(q, 1)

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
        out, horizons = torch.empty_like(q), self._last_seen(bidirectional, ahead)
        runs = zip(self._slots[window > 0], self._runs, self._lengths, strict=True)
        for slots, run, length in runs if q.numel() else ():
            earliest = first_seen(length - (run.stop - run.start), window, chunked)
            k, v = read_kv(cache, slots[earliest:length])
            # A weight of zero would not hide a later token's NaN, so it is taken out, and put back where it is seen.
            broken = ~(k.isfinite() & v.isfinite()).all(-1).all(0)
            k, v = k.masked_fill(broken[:, None], 0), v.masked_fill(broken[:, None], 0)
            step = max(MAX_PAIRS // length, 1)
            for rows in (slice(first, min(first + step, run.stop)) for first in range(run.start, run.stop, step)):
                age = self._positions[rows, None] - torch.arange(earliest, length, device=q.device)
                reach = self._positions[rows, None] % window + 1 if chunked else window or length
                visible = (age >= self._positions[rows, None] - horizons[rows, None]) & (age < reach)
                queries = q[rows].view(len(visible), -1, k.shape[2]).transpose(0, 1)
                mixed = attend(queries, k, v, visible, scale, softcap, sinks)
                mixed = mixed.masked_fill((visible & broken).any(-1, keepdim=True), math.nan)
                out[rows] = mixed.transpose(0, 1).flatten(1)
        return out

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if isinstance(activation, str) and activation in UNGATED:
            return ACTIVATIONS[activation](gate_up)
        gate, up = gate_up.tensor_split(2, dim=-1)
        if isinstance(activation, ClampedSwiglu):
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
            return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
        return ACTIVATIONS[activation](gate) * up

    def experts(self, x: Tensor, scores: Tensor, moe: Experts, shared: Tensor | None) -> Tensor:
        count = len(moe.experts)
        picks, weights = route(scores[:, :count], moe)
        out = torch.zeros_like(x)
        if shared is not None:
            out += shared * scores[:, count:].sigmoid() if scores.shape[1] > count else shared
        for index in picks.unique().tolist():
            rows, places = (picks == index).nonzero(as_tuple=True)
            expert, weight = moe.experts[index], weights[rows, places, None]
            before, after = (weight, 1.0) if moe.rule.weighs_inputs else (1.0, weight)
            inner = self.act_and_mul(self.linear(x[rows], expert.gate_up) * before, moe.activation)
            out[rows] += self.linear(inner, expert.down) * after
        return out

    def adapt(self, x: Tensor, out: Tensor, changes: Sequence[LowRank | None]) -> None:
        for slot, change in enumerate(changes):
            if change:
                rows = self._adapters == slot
                out[rows] += self.linear(self.linear(x[rows], change.down), change.up)

    def adapt_embedding(self, x: Tensor, tables: Sequence[TokenRows | None]) -> None:
        for slot, table in enumerate(tables):
            if table:
                index = self._tokens - table.first
                rows = (self._adapters == slot) & (index >= 0) & (index < table.matrix.shape[0])
                x[rows] = table.matrix.widen(index[rows])

    def adapt_logits(self, x: Tensor, logits: Tensor, heads: Sequence[TokenRows | None], ends: Sequence[int]) -> Tensor:
        out = functional.pad(logits, (0, max(ends) - logits.shape[1]))
        for slot, (head, end) in enumerate(zip(heads, ends, strict=True)):
            rows = self._adapters == slot
            if head:
                out[rows, head.first : head.first + head.matrix.shape[0]] = self.linear(x[rows], head.matrix)
            out[rows, end:] = ABSENT
        return out

    def select(self, x: Tensor) -> Tensor:
        self._adapters = self._row_adapters[self._logit_rows]  # every op from here on is over the logit rows
        return x[self._logit_rows]

    def all_reduce(self, x: Tensor, group: Group) -> None:
        group.all_reduce(x)

    def gather(self, x: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        return group.gather(x, widths)

    def _last_seen(self, bidirectional: bool, ahead: int) -> Tensor:
        """Gives the last position that each row sees."""
        if not bidirectional:
            return self._positions
        return self._horizons.minimum(self._positions + ahead) if ahead else self._horizons

    def _rotated(self, heads: Tensor, rope: Tensor, interleaved: bool) -> Tensor:
        return _rotate(heads, self._angles(rope)[:, None], interleaved)

    def _angles(self, rope: Tensor, axes: Tensor | None = None) -> Tensor:
        """Looks up each row's cosines and sines, as [rows, rotary_dim]."""
        tables = rope.view(-1, *rope.shape[-2:])
        if axes is None:
            return tables[self._rotations, self._positions]
        columns = torch.arange(rope.shape[-1], device=rope.device)
        return tables[self._rotations[:, None], self._rope_positions[:, axes.long().repeat(2)], columns]


@dataclass(frozen=True)
class EagerPass(Recording):
    """Stands in for a recording by running the pass's Python again at every step."""

    forward: Forward

    def __call__(self, batch: Batch) -> Tensor:
        return self.forward(ReferenceOps(batch))


class ReferenceBackend(Backend):
    """Keeps weights and caches as plain torch tensors, and samples in float64."""

    name = "reference"

    def __init__(self, device: torch.device = CPU) -> None:
        self._device = device

    def pack(self, weight: Weight, bias: Tensor | None = None) -> PlainMatrix:
        own = weight.clone() if isinstance(weight, Tensor) else weight
        return PlainMatrix(own, None if bias is None else bias.to(torch.float32, copy=True))

    def unpack(self, matrix: PlainMatrix) -> tuple[Weight, Tensor | None]:
        return matrix.weight.to(CPU), None if matrix.bias is None else matrix.bias.to(CPU)

    def new_cache(self, blocks: int, kv_heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        width = head_dim + kv8.scale_bytes(dtype)
        return torch.empty(2, blocks * BLOCK_TOKENS, kv_heads, width, dtype=dtype, device=self._device)

    def kv_pages(self, cache: Tensor) -> list[Tensor]:
        return [cache.unflatten(1, (cache.shape[1] // BLOCK_TOKENS, BLOCK_TOKENS)).permute(1, 3, 0, 2, 4)]

    def new_latent_cache(self, blocks: int, width: int, dtype: torch.dtype) -> Tensor:
        width += kv8.scale_bytes(dtype, latent=True)
        return torch.empty(blocks * BLOCK_TOKENS, width, dtype=dtype, device=self._device)

    def new_state(self, slots: int, width: int) -> Tensor:
        return torch.empty(slots, width, dtype=torch.float32, device=self._device)

    def record(self, forward: Forward, limits: Limits) -> Recording:
        return EagerPass(forward)

    def sampler(self) -> HostSampler:
        return HostSampler(self)

    def sample(self, logits: Tensor, specs: Sequence[SampleSpec]) -> list[int]:
        return [_sample(row, spec) for row, spec in zip(logits, specs, strict=True)]

    def log_sum_exp(self, logits: Tensor) -> list[float]:
        return logits.double().logsumexp(-1).tolist()


def route(scores: Tensor, moe: Experts) -> tuple[Tensor, Tensor]:
    """Returns each row's chosen experts, the best first, and their weights. Both are [rows, chosen]."""
    rule = moe.rule
    ranks = scores if rule.bias is None else scores.sigmoid() + rule.bias
    if rule.groups > 1:
        runs = ranks.unflatten(1, (rule.groups, -1))
        best = runs.topk(1 if rule.bias is None else 2).values.sum(-1)
        dropped = best.argsort(descending=True, stable=True)[:, rule.kept_groups :]
        ranks = runs.scatter(1, dropped[:, :, None].expand(-1, -1, runs.shape[2]), -math.inf).flatten(1)
    order = ranks.argsort(descending=True, stable=True)
    picks = order[:, : moe.chosen]
    if rule.sigmoid:
        weights = scores.gather(1, picks).sigmoid()
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) if moe.normalize else weights
    else:
        weights = scores.gather(1, picks if moe.normalize else order).softmax(-1)[:, : moe.chosen]
    return picks, weights if rule.gains is None else weights * rule.gains[picks]


def read_kv(cache: Tensor, slots: Tensor) -> Tensor:
    """Returns the keys and the values in some slots, as float32 [2, kv_heads, slots, head_dim]."""
    return torch.stack([kv8.read(part, slots) for part in cache.unbind()]).transpose(1, 2)


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, softcap: float, sinks: Tensor | None
) -> Tensor:
    """q is [heads, rows, head_dim], k and v are [kv_heads, positions, head_dim], and visible is [rows, positions]."""
    if not softcap and sinks is None:
        return functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
    scores = q @ k.mT * scale
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(visible), 1)], -1)
    return scores.softmax(-1)[..., : v.shape[1]] @ v


def _normalize(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, rope: Tensor, interleaved: bool = False) -> Tensor:
    cos, sin = rope.chunk(2, dim=-1)
    pairs, rest = x.tensor_split([rope.shape[-1]], dim=-1)
    low, high = (pairs[..., 0::2], pairs[..., 1::2]) if interleaved else pairs.chunk(2, dim=-1)
    rotated = torch.stack([low * cos - high * sin, high * cos + low * sin], dim=-1 if interleaved else -2)
    return torch.cat([rotated.flatten(-2), rest], dim=-1)


def _sample(logits: Tensor, spec: SampleSpec) -> int:
    """Samples a token as `SampleSpec` defines it, in float64."""
    if not math.isfinite(logits.max()):
        return -1
    if spec.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / spec.temperature).exp()
    weights[weights < spec.min_p] = 0
    if 0 < spec.top_k < len(weights):
        weights[weights < weights.topk(spec.top_k).values[-1]] = 0
    if spec.top_p < 1:
        ordered = weights.sort(descending=True).values
        mass = ordered.cumsum(0)
        weights[weights < ordered[torch.searchsorted(mass, spec.top_p * mass[-1])]] = 0
    high, low = divmod(spec.key, 1 << 32)
    tokens = torch.arange(len(weights), device=weights.device)
    uniform = ((_murmur_mix(_murmur_mix(tokens + low) ^ high) >> 1).double() + 0.5) / 2**31
    return int((weights / -torch.log1p(-uniform)).argmax())


def _murmur_mix(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16
