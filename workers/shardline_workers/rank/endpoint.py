"""Connects rank 0's engines to the router, and decides which of them takes new requests."""

import contextlib

from shardline_core.messages import PAUSED, Cancel, Command, Load, Paused, Prefetch, Report
from shardline_workers.engine.engine import Engine
from shardline_workers.rank.links import Link


class EngineEndpoint:
    """Passes the router's commands to the engines, and the engines' reports to the router.

    Each epoch that runs has an engine, and they take turns at the steps. A request is bound to the epoch, and so the
    weights, that the router last heard of. An engine that must make way for another is therefore only dropped after
    the router has acknowledged a pause, since that comes after every request that it sent before.
    """

    def __init__(self) -> None:
        self.router: Link | None = None
        self.engines: dict[int, Engine] = {}  # by epoch, in the order of their turns
        self.current: Engine | None = None  # the one that was last resumed. The router knows only its prefix cache
        self._epoch = PAUSED
        self._announced: int | None = None  # the epoch that the router was last told
        self._announced_held: set[int] = set()
        self._unacked = 0  # pauses that the router has not acknowledged
        self._unacked_forced = 0  # how many of those were forced. The router has failed what it sent before
        self._forced = False

    @property
    def idle(self) -> bool:
        return all(engine.idle for engine in self.engines.values())

    @property
    def drained(self) -> bool:
        """Says whether it is paused, the router can send it no more requests, and the last sequence has ended."""
        told = self.router is None or (self._announced == PAUSED and self._unacked == self._unacked_forced)
        return self._epoch == PAUSED and told and self.idle

    def connect(self, router: Link | None) -> None:
        """Replaces the link to the router, and drops the old router's sequences."""
        if self.router:
            self.router.close()
        self.router, self._announced, self._unacked, self._unacked_forced = router, None, 0, 0
        self._announced_held = set()
        for engine in self.engines.values():
            engine.reset()

    def handle(self, command: Command) -> None:
        if isinstance(command, Paused):
            self._unacked -= 1
            self._unacked_forced = max(0, self._unacked_forced - 1)
        elif not self._unacked_forced and not isinstance(command, Prefetch):
            for epoch, engine in self.engines.items():
                if isinstance(command, Cancel) or command.epoch == epoch:
                    engine.handle(command)

    def pause(self, force: bool) -> None:
        """Asks the router, in the next report, to send no more requests. `force` also drops all sequences."""
        self._epoch, self._forced = PAUSED, force
        for engine in self.engines.values() if force else ():
            engine.reset()

    def resume(self, epoch: int) -> None:
        """Announces an epoch at once, so that the router hears of it even if a pause follows."""
        if self.engines[epoch] is not self.current:
            self.flush_cache()
        self._epoch, self.current = epoch, self.engines[epoch]
        self.send(self._report())

    def flush_cache(self) -> None:
        """Empties the prefix caches. An engine that only finishes its sequences then reuses the memory that it has."""
        for engine in self.engines.values():
            engine.flush_cache()
        self.send(self._report())

    def keep(self, epochs: frozenset[int]) -> None:
        """Drops the other epochs' engines. The router hears that their sequences and cached blocks are gone."""
        kept = {epoch: engine for epoch, engine in self.engines.items() if epoch in epochs}
        if self.current and self.current not in kept.values():
            self.flush_cache()
            self.current = None
        self.engines = kept

    def step(self) -> Report:
        """Runs a step of the next engine that has work.

        New sequences are announced first, as they may be gone by the step's own report.
        """
        if not (busy := [epoch for epoch, engine in self.engines.items() if not engine.idle]):
            return self._report()
        engine = self.engines[busy[0]] = self.engines.pop(busy[0])
        running, chunks = engine.load.running, engine.schedule(wait=len(busy) == 1)
        if not engine.in_flight and (load := engine.load).running > running:
            self.send(Report(load))
        report = engine.execute(chunks)
        return report if engine is self.current else Report(report.load, report.outputs)

    def send(self, report: Report) -> None:
        """Sends a report to the router, with the load of all engines, and the epochs if they have changed."""
        report.forced, self._forced = self._forced, False
        if self.router is None:
            return
        if len(self.engines) > 1:
            report.load = self._total_load()
        if self._announced != self._epoch:
            report.epoch = self._announced = self._epoch
            report.context = self.current.context if self.current else None
            self._unacked += self._epoch == PAUSED
        if self.engines.keys() != self._announced_held:
            report.held, self._announced_held = list(self.engines), set(self.engines)
        if report.forced:
            self._unacked_forced = self._unacked
        with contextlib.suppress(OSError):  # the link's reader sees the error too, and disconnects
            self.router.send(report)

    def _report(self) -> Report:
        return self.current.report() if self.current else Report(Load())

    def _total_load(self) -> Load:
        loads = [engine.load for engine in self.engines.values()]
        return Load(
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting for load in loads),
            preemptions=self.current.load.preemptions if self.current else 0,  # a sum would fall as an engine goes
            kv_use=max(load.kv_use for load in loads),
        )
