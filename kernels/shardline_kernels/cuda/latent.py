"""Implements `LatentOps` with the Triton kernels, as a part of `CudaOps`."""

from collections.abc import Callable

from torch import Tensor

from shardline_kernels.cuda.kernels import latent_attention, latent_indexer, latent_rows
from shardline_kernels.cuda.kernels.batch import DeviceBatch
from shardline_kernels.cuda.kernels.layout import DeviceMatrix
from shardline_kernels.cuda.kernels.tiles import Target
from shardline_kernels.latent import LatentNorm, Rotation
from shardline_kernels.ops import BLOCK_TOKENS


class CudaLatentOps:
    """Runs the ops of latent attention for the batch that `CudaOps` holds."""

    _batch: DeviceBatch
    _target: Target
    _on_device: Callable[[Tensor], Tensor]
    _rope_length = 2**31  # no stored token lies past its RoPE table, which a graph's block tables do not show

    def rotate_heads(self, x: Tensor, heads: int, rotation: Rotation) -> None:
        latent_rows.rotate_heads(x, heads, rotation.map(self._on_device), self._batch, self._target)

    def store_latent(self, x: Tensor, first: int, norm: LatentNorm, rotation: Rotation, cache: Tensor) -> None:
        norm, rotation = norm.map(self._on_device), rotation.map(self._on_device)
        self._rope_length = rotation.rope.shape[-2]
        latent_rows.store_latent(x, first, norm, rotation, cache, self._batch, self._target)

    def store_rows(self, x: Tensor, first: int, cache: Tensor, ahead: bool = False) -> None:
        latent_rows.store_rows(x, first, cache, self._batch.logit_slots if ahead else self._batch.slots, ahead)

    def load_rows(self, cache: Tensor, first: int, width: int) -> Tensor:
        return latent_rows.load_rows(cache, first, width, self._batch.slots, self._target.dtype)

    def head_linear(self, x: Tensor, matrix: DeviceMatrix, heads: int, outputs: int) -> Tensor:
        [part] = matrix.parts
        return latent_rows.head_linear(x, part.data, heads, outputs, self._target)

    def pick_positions(self, q: Tensor, weights: Tensor, cache: Tensor, count: int) -> Tensor:
        longest = min(self._rope_length, len(self._batch.tables) * BLOCK_TOKENS)
        return latent_indexer.pick_positions(q, weights, cache, count, longest, self._batch, self._target)

    def latent_attention(
        self, absorbed: Tensor, q: Tensor, heads: int, cache: Tensor, scale: float, picks: Tensor | None = None
    ) -> Tensor:
        return latent_attention.attend(absorbed, q, heads, cache, scale, picks, self._batch, self._target)
