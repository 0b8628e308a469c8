"""Records the ops of latent attention and its sparse indexer, whose kernels are in csrc/isa/latent.h."""

from functools import cached_property

from torch import Tensor

from shardline_kernels.cpu import _native
from shardline_kernels.cpu.buffers import BufferRecorder
from shardline_kernels.cpu.layout import LatentCache, PackedMatrix
from shardline_kernels.latent import LatentNorm, Rotation


class LatentRecorder(BufferRecorder):
    """Implements `LatentOps` by appending to a program."""

    def rotate_heads(self, x: Tensor, heads: int, rotation: Rotation) -> None:
        self._latent.rotate_heads(self._rows(x), heads, self._rotation(rotation))

    def store_latent(self, x: Tensor, first: int, norm: LatentNorm, rotation: Rotation, cache: LatentCache) -> None:
        native_norm = _native.LatentNorm(
            norm.weight.tolist(), [] if norm.bias is None else norm.bias.tolist(), norm.eps
        )
        self._latent.store_latent(self._rows(x), first, native_norm, self._rotation(rotation), cache.native)
        self._held.append(cache)

    def store_rows(self, x: Tensor, first: int, cache: LatentCache, ahead: bool = False) -> None:
        self._latent.store_rows(self._rows(x), first, cache.native, ahead)
        self._held.append(cache)

    def load_rows(self, cache: LatentCache, first: int, width: int) -> Tensor:
        out = self._new(width, selected=False)
        self._latent.load_rows(cache.native, first, self._rows(out))
        self._held.append(cache)
        return out

    def head_linear(self, x: Tensor, matrix: PackedMatrix, heads: int, outputs: int) -> Tensor:
        out = self._like(x, heads * outputs)
        self._latent.head_linear(self._rows(x), matrix.native, heads, self._rows(out))
        self._held.append(matrix)
        return out

    def pick_positions(self, q: Tensor, weights: Tensor, cache: LatentCache, count: int) -> Tensor:
        """Returns the int32 picks in a buffer whose dtype says float32, as every buffer's does."""
        out = self._like(q, count)
        self._latent.pick_positions(self._rows(q), self._rows(weights), cache.native, self._rows(out))
        self._held.append(cache)
        return out

    def latent_attention(
        self, absorbed: Tensor, q: Tensor, heads: int, cache: LatentCache, scale: float, picks: Tensor | None = None
    ) -> Tensor:
        out, picked = self._like(absorbed, absorbed.shape[1]), None if picks is None else self._rows(picks)
        self._latent.attention(self._rows(absorbed), self._rows(q), heads, cache.native, scale, picked, self._rows(out))
        self._held.append(cache)
        return out

    @cached_property
    def _latent(self) -> _native.LatentProgram:
        return _native.LatentProgram(self._program)

    def _rotation(self, rotation: Rotation) -> _native.Rotation:
        rope, first, interleaved = rotation
        self._held.append(rope)
        return _native.Rotation((rope if rope.ndim == 3 else rope[None]).numpy(), first, interleaved)
