"""Judges from its ranks' pulses whether a replica has stalled, and which rank is the cause. No I/O and no clock."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardline_workers.rank.vitals import Vitals
from shardline_workers.rpc.messages import PULSE_SECONDS, Pulse

SILENT_SECONDS = 6  # after which a rank is examined
IDLE_SECONDS = 10  # of a step in which nothing moves and no thread wants a core


class Stall(NamedTuple):
    rank: int
    cause: str


class Watchdog:
    """Time is counted in ticks, one for each pulse that is due, so a pause of the watcher's own counts for nothing.

    A long prefill keeps a thread running, and a starved rank has one waiting for a core. Only `step_seconds` ends
    those. It is also all that times a GPU's step, during which the host's threads tell nothing.
    """

    def __init__(self, step_seconds: float, on_gpus: bool) -> None:
        self._step_seconds = step_seconds
        self._idle_seconds = step_seconds if on_gpus else min(IDLE_SECONDS, step_seconds)
        self._last: dict[int, Pulse] = {}
        self._silent: Counter[int] = Counter()
        self._idle = 0

    def tick(self, pulses: Mapping[int, Pulse], ranks: int, vital: int) -> Stall | None:
        """`pulses` are those since the last tick. Of the `ranks` that are alive, the first `vital` run the steps."""
        moved = any(
            pulse.working or pulse.rounds != self._last.get(rank, pulse).rounds for rank, pulse in pulses.items()
        )
        self._last = {rank: pulse for rank, pulse in (self._last | dict(pulses)).items() if rank < ranks}
        # Rank 0 relays the others' pulses, so their silence means nothing during its own.
        late = [rank for rank in range(ranks) if rank not in pulses]
        self._silent = Counter({rank: self._silent[rank] + (rank == 0 or 0 in pulses) for rank in late})
        if 0 not in pulses:
            return None
        step_seconds, heard_all = pulses[0].step_seconds, all(rank >= vital for rank in late)
        self._idle = 0 if moved or step_seconds <= PULSE_SECONDS else self._idle + heard_all
        awaited = min(range(vital), key=lambda rank: self._last.get(rank, Pulse(rank)).rounds)
        if step_seconds > self._step_seconds:
            return Stall(awaited, f"held a step up for over {self._step_seconds:g} s (--step-timeout)")
        if self._idle * PULSE_SECONDS > self._idle_seconds:
            return Stall(awaited, f"hung in a step, with no progress for {self._idle_seconds:g} s")
        return None

    @property
    def silent(self) -> list[int]:
        """The ranks to examine."""
        return [rank for rank, ticks in self._silent.items() if ticks * PULSE_SECONDS >= SILENT_SECONDS]

    def judge(self, rank: int, vitals: Vitals | None) -> Stall | None:
        """Of a silent rank. `vitals` is None if its node gave no answer."""
        seconds = self._silent[rank] * PULSE_SECONDS
        if vitals is None:
            return Stall(rank, f"was silent for {seconds:g} s, and its node does not answer")
        if vitals == "stopped":
            return Stall(rank, f"was silent for {seconds:g} s, and is stopped by a signal or a debugger")
        if seconds >= (self._step_seconds if vitals == "working" else self._idle_seconds):
            return Stall(rank, f"was silent for {seconds:g} s")
        return None
