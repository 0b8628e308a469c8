"""Runs the ops of latent attention in plain torch, as a part of the reference back end. A cache is [slots, width]."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_kernels import kv8
from shardline_kernels.latent import NO_POSITION, LatentNorm, Rotation
from shardline_kernels.ops import BLOCK_TOKENS

MAX_SCORES = 1 << 24  # that are held at a time, over all heads


class LatentReference(ABC):
    """Implements `LatentOps` for `ReferenceOps`, which holds the batch."""

    _positions: Tensor
    _logit_rows: Tensor
    _runs: list[slice]
    _lengths: list[int]
    _slots: dict[bool, Tensor]

    @abstractmethod
    def _rotated(self, heads: Tensor, rope: Tensor, interleaved: bool) -> Tensor:
        """Rotates the first columns of heads [rows, heads, head_dim], each row by its own position."""

    def rotate_heads(self, x: Tensor, heads: int, rotation: Rotation) -> None:
        part = x.unflatten(1, (heads, -1))[..., rotation.first :]
        part.copy_(self._rotated(part.clone(), rotation.rope, rotation.interleaved))  # a copy, for autograd

    def store_latent(self, x: Tensor, first: int, norm: LatentNorm, rotation: Rotation, cache: Tensor) -> None:
        width, size = kv8.vector_width(cache, latent=True), len(norm.weight)
        normed, rest = x[:, first : first + width].tensor_split([size], dim=1)
        if norm.bias is None:
            normed = functional.rms_norm(normed, [size], norm.weight, norm.eps)
        else:
            normed = functional.layer_norm(normed, [size], norm.weight, norm.bias, norm.eps)
        self.rotate_heads(vectors := torch.hstack([normed, rest]), 1, rotation)
        kv8.write(cache, self._own_slots(), vectors, size)

    def store_rows(self, x: Tensor, first: int, cache: Tensor, ahead: bool = False) -> None:
        slots = self._own_slots()
        if ahead:
            slots = slots[self._logit_rows] + 1
            x, slots = x[slots % BLOCK_TOKENS > 0], slots[slots % BLOCK_TOKENS > 0]
        kv8.write(cache, slots, x[:, first : first + cache.shape[1]])

    def load_rows(self, cache: Tensor, first: int, width: int) -> Tensor:
        return functional.pad(cache[self._own_slots()].float(), (first, width - first - cache.shape[1]))

    def head_linear(self, x: Tensor, matrix: Any, heads: int, outputs: int) -> Tensor:
        weights = matrix.widen().unflatten(0, (heads, -1))[:, :outputs]
        return torch.einsum("rhi,hoi->rho", x.unflatten(1, (heads, -1))[..., : weights.shape[2]], weights).flatten(1)

    def pick_positions(self, q: Tensor, weights: Tensor, cache: Tensor, count: int) -> Tensor:
        heads = weights.shape[1]
        out = torch.full((len(q), count), NO_POSITION, dtype=torch.int32, device=q.device)
        for rows, keys, visible in self._contexts(cache, heads):
            scores = (weights[rows, :, None] * (q[rows].unflatten(1, (heads, -1)) @ keys.T).relu()).sum(1)
            scores = scores.masked_fill(scores.isnan() | ~visible, -math.inf)
            best = scores.argsort(descending=True, stable=True)[:, :count].sort().values
            out[rows, : best.shape[1]] = best.masked_fill(~visible.gather(1, best), NO_POSITION).int()
        return out

    def latent_attention(
        self, absorbed: Tensor, q: Tensor, heads: int, cache: Tensor, scale: float, picks: Tensor | None = None
    ) -> Tensor:
        out, rank = torch.empty_like(absorbed), absorbed.shape[1] // heads
        rotated = q.unflatten(1, (heads, -1))[
            ..., q.shape[1] // heads - (kv8.vector_width(cache, latent=True) - rank) :
        ]
        for rows, vectors, visible in self._contexts(cache, heads, rank):
            if picks is not None:  # NO_POSITION falls in an extra column
                chosen = visible.new_zeros(len(visible), len(vectors) + 1)
                visible = chosen.scatter_(1, picks[rows].long() + 1, True)[:, 1:]
            # A weight of zero would not hide an unseen token's NaN, so it stays only in the key, whose score is masked.
            values = vectors[:, :rank].nan_to_num()
            scores = torch.cat([absorbed[rows].unflatten(1, (heads, rank)), rotated[rows]], -1) @ vectors.T * scale
            out[rows] = (scores.masked_fill_(~visible[:, None], -math.inf).softmax(-1) @ values).flatten(1)
        return out

    def _own_slots(self) -> Tensor:
        runs = zip(self._slots[False], self._runs, strict=True)
        return torch.cat([slots[self._positions[run]] for slots, run in runs])

    def _contexts(self, cache: Tensor, heads: int, rank: int | None = None) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields runs of rows, their sequence's vectors [positions, width], and which of those each row may see."""
        for slots, run, length in zip(self._slots[False], self._runs, self._lengths, strict=True):
            vectors, step = kv8.read(cache, slots[:length], rank), max(MAX_SCORES // (heads * length), 1)
            for rows in (slice(first, min(first + step, run.stop)) for first in range(run.start, run.stop, step)):
                yield rows, vectors, self._positions[rows, None] >= torch.arange(length, device=cache.device)
