"""Lets one of several routers have a replica to itself, for the trial of a request that may crash it."""

import asyncio
import secrets
from typing import Protocol

from shardline_router.tallies import Tally

CLAIM_SECONDS = 0.5  # for the other routers to hear of a claim, and to take their sequences off its replica


class Reviewer(Protocol):
    def review(self) -> None:
        """Acts on the claims as they now are."""


class TrialClaims:
    """Keeps this router's claim and the others'. Of those made at about the same time, the lowest number wins."""

    def __init__(self, reviewer: Reviewer) -> None:
        self._reviewer = reviewer
        self.tally = Tally()
        self._others: dict[int, str] = {}  # the replica of each, by its number
        self._own: tuple[str, int] | None = None
        self._waiting: asyncio.TimerHandle | None = None

    @property
    def taken(self) -> set[str]:
        """Names the replicas that this router must leave to others."""
        return set(self._others.values())

    def hear(self, replica: str, number: int, amount: int) -> None:
        if amount < 0:
            del self._others[number]
        else:
            self._others[number] = replica
            if self._own and self._waiting and number < self._own[1]:
                self.release()
        self._reviewer.review()

    def grant(self, candidates: list[str]) -> str | None:
        """Returns one of those replicas that is this router's alone, or else claims the first for a later review."""
        if not self.tally.shared:
            return candidates[0]
        if self._own and self._own[0] in candidates:
            return None if self._waiting else self._own[0]
        self.release()
        if not self._others:
            self._own = candidates[0], secrets.randbits(62)
            self.tally.tell(*self._own, 1)
            self._waiting = asyncio.get_running_loop().call_later(CLAIM_SECONDS, self._mature)
        return None

    def release(self) -> None:
        if self._own:
            self.tally.tell(*self._own, -1)
        if self._waiting:
            self._waiting.cancel()
        self._own = self._waiting = None

    def _mature(self) -> None:
        self._waiting = None
        self._reviewer.review()
