"""Declares the ops of latent attention (MLA), whose cache is one vector for each token, and of its sparse indexer.

A token's vector is its compressed KV, `rank` wide, and then one rotated key that all heads share. No key or value is
ever expanded from it. Instead `head_linear` absorbs a head's key projection into its query, attention mixes the
compressed vectors themselves, and `head_linear` turns each head's mixture into its value. Prefill and decode both do
this, so a token's bits need not depend on its chunk.

A cache comes from `Backend.new_latent_cache`, and takes the batch's `tables`. An indexer keeps its keys in another.
A rank that holds no heads calls none of attention's ops.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.nn.functional import pad

HEAD_ROWS = 16  # each head of `head_linear`'s matrix starts at a multiple of so many rows
NO_POSITION = -1


class Rotation(NamedTuple):
    """Says which columns of a head RoPE rotates: `rotary_dim` of them, from `first` on, paired as in `store_kv`."""

    rope: Tensor  # float32 [tables, positions, rotary_dim], cosines and then sines
    first: int
    interleaved: bool

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rotation":
        return self._replace(rope=change(self.rope))


class LatentNorm(NamedTuple):
    """Holds the norm of a vector's first len(weight) columns: an RMSNorm, or with a bias, a LayerNorm."""

    weight: Tensor  # float32
    bias: Tensor | None  # float32
    eps: float

    def map(self, change: Callable[[Tensor], Tensor]) -> "LatentNorm":
        return self._replace(weight=change(self.weight), bias=None if self.bias is None else change(self.bias))


def stack_heads(weights: Tensor) -> Tensor:
    """Lays out [heads, outputs, inputs] as the weight that `head_linear` takes, once a back end has packed it."""
    return pad(weights, (0, 0, 0, -weights.shape[1] % HEAD_ROWS)).flatten(0, 1)


class LatentOps(Protocol):
    """The ops that latent attention adds to `Ops`."""

    def rotate_heads(self, x: Tensor, heads: int, rotation: Rotation) -> None:
        """Rotates each head of x [rows, heads * head_dim] in place."""

    def store_latent(self, x: Tensor, first: int, norm: LatentNorm, rotation: Rotation, cache: Any) -> None:
        """Takes the cache's width of x's columns from `first` on, normalizes them, rotates them, and caches them.

        The rotation's `first` counts from the first of those columns. x stays as it was.
        """

    def store_rows(self, x: Tensor, first: int, cache: Any, ahead: bool = False) -> None:
        """Caches the cache's width of x's columns from `first` on, as they are. Hidden states are kept this way.

        With `ahead`, x has the logit rows. Each is stored at the position after its own, unless that begins a block.
        """

    def load_rows(self, cache: Any, first: int, width: int) -> Tensor:
        """Gives [rows, width]: the vector at each row's position, in the columns from `first` on, among zeros."""

    def head_linear(self, x: Tensor, matrix: Any, heads: int, outputs: int) -> Tensor:
        """Multiplies each head of x [rows, heads * head_dim] by a matrix of its own, and gives [rows, heads * outputs].

        The matrix is a packed `stack_heads`, in floats and with no bias. If it has fewer inputs than `head_dim`, it
        takes each head's first columns.
        """

    def pick_positions(self, q: Tensor, weights: Tensor, cache: Any, count: int) -> Tensor:
        """Finds the `count` positions with the highest scores for each row, among its own and the earlier ones.

        q is [rows, heads * the cache's width], and weights is float32 [rows, heads]. A position's score is the sum
        over the heads of weight * relu(q . its vector). Ties go to the earlier position, and NaN counts as -inf.
        The result is only for `latent_attention`. It is int32 [rows, count]: ascending positions, then NO_POSITION.
        """

    def latent_attention(
        self, absorbed: Tensor, q: Tensor, heads: int, cache: Any, scale: float, picks: Tensor | None = None
    ) -> Tensor:
        """Attends causally over the cache, this step's vectors included, and gives [rows, heads * rank].

        absorbed is [rows, heads * rank]. A head's query is its part of that, and then the last `width - rank` columns
        of its part of q [rows, heads * head_dim]. A position's key is its whole vector, and its value is the first
        `rank` numbers. With `picks` from `pick_positions`, a row sees only those positions.
        """
