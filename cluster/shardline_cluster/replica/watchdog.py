"""Decides from the ranks' heartbeats whether a replica has stalled, and on which rank. It has no I/O or clock."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardline_workers.rank.process_state import ProcessState
from shardline_workers.rank.rpc import HEARTBEAT_SECONDS, Heartbeat

SILENT_SECONDS = 6  # after which a rank is examined
IDLE_SECONDS = 10  # of a step in which nothing moves and no thread wants a core


class Stall(NamedTuple):
    rank: int
    cause: str


class Watchdog:
    """Detects stalls. It counts time in ticks, one for each heartbeat due, so its own pauses count for nothing.

    A long prefill keeps a thread running, and a starved rank has one waiting for a core, so only `step_seconds` ends
    those. It is also the only limit on a GPU's step, during which the host's threads are idle.
    """

    def __init__(self, step_seconds: float, on_gpus: bool) -> None:
        self._step_seconds = step_seconds
        self._idle_seconds = step_seconds if on_gpus else min(IDLE_SECONDS, step_seconds)
        self._last: dict[int, Heartbeat] = {}
        self._silent: Counter[int] = Counter()
        self._idle = 0

    def tick(self, heartbeats: Mapping[int, Heartbeat], ranks: int, required: int) -> Stall | None:
        """Takes the heartbeats since the last tick. Of the `ranks` that are alive, the first `required` run steps."""
        moved = any(
            pulse.working or pulse.rounds != self._last.get(rank, pulse).rounds for rank, pulse in heartbeats.items()
        )
        self._last = {rank: pulse for rank, pulse in (self._last | dict(heartbeats)).items() if rank < ranks}
        # Rank 0 relays the others' pulses, so their silence means nothing during its own.
        late = [rank for rank in range(ranks) if rank not in heartbeats]
        self._silent = Counter({rank: self._silent[rank] + (rank == 0 or 0 in heartbeats) for rank in late})
        if 0 not in heartbeats:
            return None
        step_seconds, heard_all = heartbeats[0].step_seconds, all(rank >= required for rank in late)
        self._idle = 0 if moved or step_seconds <= HEARTBEAT_SECONDS else self._idle + heard_all
        awaited = _awaited([self._last.get(rank, Heartbeat(rank)) for rank in range(required)])
        if step_seconds > self._step_seconds:
            return Stall(awaited, f"held a step up for over {self._step_seconds:g} s (--step-timeout)")
        if self._idle * HEARTBEAT_SECONDS > self._idle_seconds:
            return Stall(awaited, f"hung in a step, with no progress for {self._idle_seconds:g} s")
        return None

    @property
    def silent(self) -> list[int]:
        """Lists the ranks that have been silent long enough to be examined."""
        return [rank for rank, ticks in self._silent.items() if ticks * HEARTBEAT_SECONDS >= SILENT_SECONDS]

    def judge(self, rank: int, state: ProcessState | None) -> Stall | None:
        """Decides whether a silent rank has stalled. `state` is None if its node gave no answer."""
        seconds = self._silent[rank] * HEARTBEAT_SECONDS
        if state is None:
            return Stall(rank, f"was silent for {seconds:g} s, and its node does not answer")
        if state == "stopped":
            return Stall(rank, f"was silent for {seconds:g} s, and is stopped by a signal or a debugger")
        if seconds >= (self._step_seconds if state == "working" else self._idle_seconds):
            return Stall(rank, f"was silent for {seconds:g} s")
        return None


def _awaited(pulses: list[Heartbeat]) -> int:
    """Finds the rank that the others wait for: the one that is furthest behind, in a stage that is running a batch."""
    if any(each.awaits_stage for each in pulses):
        running = {each.stage for each in pulses if each.step_seconds and not each.awaits_stage}
        first = min(running or {each.stage for each in pulses if not each.awaits_stage} or {0})
        pulses = [each for each in pulses if each.stage == first] or pulses
    else:
        pulses = [each for each in pulses if each.stage == pulses[0].stage]
    return min(pulses, key=lambda each: each.rounds).rank
