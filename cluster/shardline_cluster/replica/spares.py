"""Keeps CPU rank processes started and warm, so that a replica which starts in them only has to read its weights."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.checks.checker import this_node
from shardline_cluster.replica.actor import start_rank
from shardline_cluster.replica.early import take_early_rank

WARM_SECONDS = 120.0  # a spare that takes longer to answer is replaced
LOOK_SECONDS = 3.0  # between two looks at a spare, and after one has died


@dataclass
class _Spare:
    actor: Any
    answer: asyncio.Future[None]
    asked: float


class SpareRanks:
    """Holds the spares, which reserve nothing. They are on the controller's node, and a restarted one ends them."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._spares: list[_Spare] = []

    def take(self, node_id: str) -> Any:
        """Returns a rank actor for that node, or None. One that is still warming up is ahead of a new one too."""
        return self._spares.pop(0).actor if self._spares and node_id == this_node() else None

    def keep(self, number: int, may_start: bool) -> None:
        """Ends the spares that are dead, stuck or too many, and starts those that are missing. Call it often."""
        for index, spare in reversed(list(enumerate(self._spares))):
            waited, done = time.monotonic() - spare.asked, spare.answer.done()
            lost = spare.answer.exception() and waited > LOOK_SECONDS if done else waited > WARM_SECONDS
            if lost or index >= number:
                ray.kill(self._spares.pop(index).actor)
            elif done and waited > LOOK_SECONDS:
                self._spares[index] = _warm(spare.actor)
        while may_start and len(self._spares) < number:
            here = NodeAffinitySchedulingStrategy(this_node(), soft=False)
            actor = take_early_rank(self._label) or start_rank(self._label, num_cpus=0, scheduling_strategy=here)
            self._spares.append(_warm(actor))

    async def until_warm(self) -> None:
        if self._spares:
            await asyncio.wait([spare.answer for spare in self._spares], timeout=WARM_SECONDS)


def _warm(actor: Any) -> _Spare:
    answer = asyncio.ensure_future(actor.warm_up.remote())
    answer.add_done_callback(lambda _: answer.cancelled() or answer.exception())  # or asyncio would log it
    return _Spare(actor, answer, time.monotonic())
