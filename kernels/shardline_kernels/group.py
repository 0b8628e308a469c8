"""The ranks of one replica, as the ops see them. cpu/group.py and distributed.py make them."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

PEER_TIMEOUT_SECONDS = 120.0


class Group(Protocol):
    """A wait on a peer raises ConnectionError after a timeout, or soon after any rank calls `abort`."""

    rank: int

    @property
    def rounds(self) -> int:
        """Rises with each collective that this rank enters, so the rank that the others await has the least."""

    def all_reduce(self, x: Tensor) -> None:
        """Sums x over the ranks, in place."""

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Rank r's x is [rows, widths[r]]. Rank 0 gets them side by side; the others' result has no meaning."""

    def abort(self) -> None:
        """For good. Any thread may call it, and it does not block."""
