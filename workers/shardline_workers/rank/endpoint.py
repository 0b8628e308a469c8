"""Connects rank 0's engines to the routers, and decides which of them takes new requests."""

from collections import defaultdict
from itertools import count

from shardline_core.messages import PAUSED, Cancel, Command, Load, Output, Paused, Report
from shardline_workers.engine.engine import Engine
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.backing import Backing
from shardline_workers.engine.tiers.group import GroupCopier
from shardline_workers.engine.tiers.sources import Source
from shardline_workers.rank.links import Link
from shardline_workers.rank.router_link import ID_BITS, RouterLink

LAST_WRITES_SECONDS = 1.0  # that the last engine waits for its tiers, before it is dropped


class EngineEndpoint:
    """Passes the routers' commands to the engines. Each router gets its own outputs, and all get the load and cache.

    Each epoch that runs has an engine, and they take turns at the steps. A request is bound to the epoch, and so the
    weights, that its router last heard of. An engine that must make way for another is therefore only dropped after
    every router has acknowledged a pause, since that comes after every request that it sent before.
    """

    def __init__(self) -> None:
        self.links: dict[Link, int] = {}  # each router's, with a number that is never used again
        self._routers: dict[int, RouterLink] = {}  # by that number
        self._numbers = count()
        self.engines: dict[int, Engine] = {}  # by epoch, in the order of their turns
        self.current: Engine | None = None  # the one that was last resumed. The routers know only its prefix cache
        self.backing: Backing | None = None  # from the first engine on
        self._epoch = PAUSED
        self._forced = False

    @property
    def idle(self) -> bool:
        return all(engine.idle for engine in self.engines.values())

    @property
    def drained(self) -> bool:
        """Says whether it is paused, no router can send it more requests, and the last sequence has ended."""
        return self._epoch == PAUSED and all(each.paused for each in self._routers.values()) and self.idle

    def add(self, epoch: int, engine: Engine, spec: ReplicaSpec, copier: GroupCopier) -> None:
        if self.backing is None:
            self.backing = Backing(spec)
            self.backing.report_all()
        engine.connect(copier, self.backing)
        self.engines[epoch] = engine

    def own_sources(self, space: str) -> list[Source]:
        """Returns what another replica may read blocks from. Any thread may call it."""
        tiers = (engine.tiers for engine in list(self.engines.values()))
        return [source for each in tiers if each and each.space == space for source in each.own_sources]

    def connect(self, link: Link) -> None:
        """Adds a router, and tells it of the whole prefix cache."""
        self.send(self._report())  # the others' news, which the whole list would replace
        number = self.links[link] = next(self._numbers)
        router = self._routers[number] = RouterLink(link, number)
        if self.current:
            self.current.report_all()
        self._tell(router, self._report(), [])
        if self.backing:
            self.backing.report_all()
            self.send(self._report())

    def disconnect(self, link: Link) -> None:
        """Drops a router's sequences, and leaves the other routers' alone."""
        for sequence in self._routers.pop(self.links.pop(link)).sequences:
            for engine in self.engines.values():
                engine.handle(Cancel(sequence))

    def handle(self, link: Link, command: Command) -> None:
        router = self._routers[self.links[link]]
        if isinstance(command, Paused):
            router.acknowledge()
        elif own := router.translate(command):
            for epoch, engine in self.engines.items():
                if isinstance(own, Cancel) or own.epoch == epoch:
                    engine.handle(own)

    def pause(self, force: bool) -> None:
        """Asks the routers, in the next report, to send no more requests. `force` also drops all sequences."""
        self._epoch, self._forced = PAUSED, force
        for engine in self.engines.values() if force else ():
            engine.reset()

    def resume(self, epoch: int) -> None:
        """Announces an epoch at once, so that each router hears of it even if a pause follows."""
        if self.engines[epoch] is not self.current:
            self.flush_cache()
        self._epoch, self.current = epoch, self.engines[epoch]
        if tiers := self.current.tiers:
            tiers.backing.use(tiers.space)
        self.send(self._report())

    def flush_cache(self) -> None:
        """Empties the prefix caches. An engine that only finishes its sequences then reuses the memory that it has."""
        for engine in self.engines.values():
            engine.flush_cache()
        self.send(self._report())

    def keep(self, epochs: frozenset[int]) -> None:
        """Drops the other epochs' engines. The routers hear that their sequences and cached blocks are gone."""
        kept = {epoch: engine for epoch, engine in self.engines.items() if epoch in epochs}
        for epoch in self.engines.keys() - epochs:
            self.engines[epoch].close(0 if kept else LAST_WRITES_SECONDS)
        if self.current and self.current not in kept.values():
            self.flush_cache()
            self.current = None
        self.engines = kept

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()
        if self.backing:
            self.backing.close()

    def step(self) -> Report:
        """Runs a step of the next engine that has work.

        New sequences are announced first, as they may be gone by the step's own report.
        """
        if not (busy := [epoch for epoch, engine in self.engines.items() if not engine.idle]):
            return self._report()
        engine = self.engines[busy[0]]
        if len(busy) > 1:  # a new dict, as other threads look engines up
            self.engines = {epoch: each for epoch, each in self.engines.items() if epoch != busy[0]} | {busy[0]: engine}
        running, chunks = engine.load.running, engine.schedule(wait=len(busy) == 1)
        if not engine.in_flight and (load := engine.load).running > running:
            self.send(Report(load))
        report = engine.execute(chunks)
        return report if engine is self.current else Report(report.load, report.outputs)

    def send(self, report: Report) -> None:
        """Sends each router its part of a report.

        Those with no output go first, so that a client's next request finds its prefix known to any router.
        """
        report.forced, self._forced = self._forced, False
        if self.backing:
            self.backing.announce(report, self.current.prefill_rate if self.current else 0.0)
        outputs = defaultdict[int, list[Output]](list)
        for output in report.outputs:
            outputs[output.id >> ID_BITS].append(output)
        for number in sorted(self._routers, key=outputs.__contains__):
            self._tell(self._routers[number], report, outputs[number])

    def _tell(self, router: RouterLink, report: Report, outputs: list[Output]) -> None:
        """Sends a report with the load of all engines, and the epochs if they are new to that router."""
        if len(self.engines) > 1:
            report.load = self._total_load()
        router.send(report, outputs, self._epoch, self.current.context if self.current else None, set(self.engines))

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
