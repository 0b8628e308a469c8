"""Keeps the sources that a restart or a rollback would read, and warns when one is lost.

Import it only once `connection.connect` has run.
"""

import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.blocking import off_loop
from shardline_cluster.checks.checker import this_node
from shardline_cluster.checks.probe import access_fault
from shardline_cluster.control.desired import DesiredState
from shardline_cluster.control.holder import HolderActor, HoldReport
from shardline_cluster.service import NAMESPACE, Service, node_address
from shardline_cluster.state import OperationFailed
from shardline_cluster.supervisor import Supervisor
from shardline_core.storage.location import Location
from shardline_core.storage.memory_file import MemoryFile
from shardline_workers.checkpoints.sources.pinned import Calibrated, Dummy, HubModel, Located, Pinned, Sent

log = logging.getLogger("shardline")

LOCAL_SECONDS = 1.0  # between two looks at the local sources
REMOTE_SECONDS = 5.0  # and at the others, or longer if looking would take over a tenth of the time
COPY_SECONDS = 5.0  # how long an operation waits for its copy, which then goes on in the background
ANSWER_SECONDS = 10.0  # how long a call waits for a holder
STUCK_SECONDS = 120.0  # and how long it may be silent, as on a busy machine, before its sources count as lost
NO_RESTART = "A replica could not restart"
COPY_ADVICE = "If your files never change in place, set SHARDLINE_STORAGE_COPY_GB=0."


class HolderLink:
    """Calls one node's holder, one call at a time. A stuck holder delays its callers only once."""

    def __init__(self, actor: Any, node: str, address: str) -> None:
        self._actor, self.node, self.address = actor, node, address
        self._call: asyncio.Future[HoldReport] | None = None
        self._asked, self._report = 0.0, HoldReport({}, {}, {})
        self.dead = False  # its holds have ended with it, and the next holder says which cannot be made again

    async def ask(self, sources: list[Located], copy_seconds: float) -> HoldReport:
        if not self._call or self._call.done():
            # A holder takes seconds to start. An update does not wait for that, since the controller holds it too.
            hurried = not self._call and bool(sources) and all(isinstance(each, Sent) for each in sources)
            self._asked = time.monotonic()
            self._call = asyncio.ensure_future(self._actor.hold.remote(sources, copy_seconds))
            # asyncio would log a late failure that nobody had looked at.
            self._call.add_done_callback(lambda call: call.cancelled() or call.exception())
            await asyncio.wait([self._call], timeout=0 if hurried else ANSWER_SECONDS)
        holds = [source.location.hold for source in sources]
        if not self._call.done():
            if time.monotonic() - self._asked > STUCK_SECONDS:
                return HoldReport(dict.fromkeys(holds, "the process that holds it gives no answer."), {}, {})
        elif self._call.exception():
            self.dead = True
            return HoldReport(self._report.lost, dict.fromkeys(holds, "the process that holds it has ended"), {})
        else:
            self._report = self._call.result()
        return self._report

    async def serve(self) -> Location:
        location: Location = await self._actor.serve.remote(self.address)
        return location

    def end(self) -> None:
        self._actor.exit.remote()


class SourceKeeper:
    """Has each node with a rank hold the local sources, and checks the remote ones from this node."""

    def __init__(self, service: Service, state: DesiredState, supervisor: Supervisor) -> None:
        self._service, self._state, self._supervisor = service, state, supervisor
        self._holders: list[HolderLink] = []
        self._reports: dict[str, HoldReport] = {}  # by node address
        self._remote_faults: list[tuple[Pinned, str]] = []
        self._logged: set[str] = set()
        self._turn = asyncio.Lock()
        self._sources = _sources(state)
        # Updates stay open here as well as in this node's holder, so that they outlive either process.
        self._updates: dict[Path, MemoryFile] = {}

    async def run(self) -> None:
        await asyncio.gather(self._watch_local(), self._watch_remote())

    async def take_update(self, handle: str) -> tuple[Path, Location | None]:
        """Opens a trainer's tensors until a commit leaves them unused. Says where this node and others read them."""
        remote = None
        if not self._state.planner.private:
            try:
                async with self._turn:
                    await self._find_holders()
                    remote = await next(each for each in self._holders if each.address == node_address()).serve()
            except RayError as error:
                raise OperationFailed("The process that would hold the update has ended. Try again.") from error
        memory = MemoryFile.open(handle)
        self._updates[memory.path] = memory
        return memory.path, remote

    async def follow(self) -> None:
        """Takes up the desired state as it was just committed. Between commits it may leave out a needed source."""
        self._sources = _sources(self._state)
        self._close_updates(keep={each.path for each in self._needed if isinstance(each, Sent)})
        await self.hold()

    def close(self) -> None:
        self._close_updates(keep=set())

    def _close_updates(self, keep: set[Path]) -> None:
        for path in self._updates.keys() - keep:
            self._updates.pop(path).close()

    @property
    def _needed(self) -> list[Pinned | None]:
        needed: list[Pinned | None] = [source for source, _ in self._sources]
        for retired in self._supervisor.retired.weights:  # they have requests, and are loaded again after a crash
            needed += [retired.spec.weights.source, *(adapter.source for adapter in retired.spec.adapters)]
        needed += [each.original for each in needed if isinstance(each, Calibrated) and isinstance(each.original, Sent)]
        return needed + [each.base for each in needed if isinstance(each, Sent)]

    async def hold(self) -> None:
        """Holds the local sources, and releases those that are no longer needed. It never raises, or waits long."""
        async with self._turn:
            sources = [source for source in self._needed if isinstance(source, Located) and source.location.hold]
            stored = [source for source in sources if not isinstance(source, Sent)]  # what other nodes can hold
            # A holder that started during an update would take a core from it.
            if stored or self._state.holding_nodes or (sources and not self._state.pending):
                with contextlib.suppress(RayError, TimeoutError):  # Ray's head is gone, which the router handles
                    await asyncio.wait_for(self._find_holders(), ANSWER_SECONDS)
                    await asyncio.wait_for(self._end_idle_holders(), ANSWER_SECONDS)
                here, patience = node_address(), self._patience
                asks = (each.ask(sources if each.address == here else stored, patience) for each in self._holders)
                reports = await asyncio.gather(*asks)
                self._reports = dict(zip((holder.address for holder in self._holders), reports, strict=True))
        self._report()

    @property
    def _patience(self) -> float:
        return 0 if self._state.pending else COPY_SECONDS  # the ranks load a pending plan while it is copied

    @property
    def _used(self) -> set[str]:
        """Gives the addresses of the nodes that have a rank."""
        return {rank.node for replica in self._supervisor.describe().replicas for rank in replica.ranks}

    async def _end_idle_holders(self) -> None:
        """Leaves a node that no replica will return to, since Ray's autoscaler keeps any node that has an actor."""
        if all(replica.state in ("ready", "asleep") for replica in self._supervisor.describe().replicas):
            needed = {node_address(), *self._used}
            for holder in [each for each in self._holders if each.address not in needed]:
                self._holders.remove(holder)
                self._state.holding_nodes.discard(holder.node)
                holder.end()

    async def _find_holders(self) -> None:
        """Keeps a holder on this machine, and on each live one that has or has had a rank."""
        self._holders = [holder for holder in self._holders if not holder.dead]
        here, used = this_node(), self._used
        nodes, addresses = {each.node for each in self._holders}, {each.address for each in self._holders}
        if nodes and nodes >= self._state.holding_nodes and addresses >= used:
            return
        alive = {node["NodeID"]: node["NodeManagerAddress"] for node in await off_loop(ray.nodes) if node["Alive"]}
        chosen = {address: node for node, address in alive.items() if address in used}  # one Ray node to a machine
        chosen |= {alive[node]: node for node in (here, *self._state.holding_nodes) if node in alive}
        self._state.holding_nodes = set(chosen.values())
        for address, node in chosen.items():
            if node not in nodes:
                self._holders.append(HolderLink(await off_loop(self._find_or_start_holder, node), node, address))

    def _find_or_start_holder(self, node: str) -> Any:
        planner = self._state.planner
        actor_class: Any = ray.remote(HolderActor)
        return actor_class.options(
            name=f"{self._service.name}/holder-{planner.server_id}-{node}",
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",  # or it would end with this controller
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(self._service, planner.server_id, planner.copy_limit)

    async def _watch_local(self) -> None:
        while True:
            await self.hold()
            await asyncio.sleep(LOCAL_SECONDS)

    async def _watch_remote(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(REMOTE_SECONDS if self._remote_faults else max(REMOTE_SECONDS, 10 * took))
            began, remote = time.monotonic(), [each for each, loss in self._sources if loss and not _hold_of(each)]
            if not self._state.planner.private and node_address() not in self._used:  # no rank reads its hub cache
                remote = [each for each in remote if not isinstance(each, HubModel)]
                self._remote_faults = [(each, why) for each, why in self._remote_faults if each in remote]
            for source in [source for index, source in enumerate(remote) if source not in remote[:index]]:
                cause = await off_loop(access_fault, source)
                others = [(each, why) for each, why in self._remote_faults if each != source and each in remote]
                self._remote_faults = [*others, (source, cause)] if cause else others
                self._report()
            took = time.monotonic() - began

    def _report(self) -> None:
        """Publishes the faults of the sources that are still needed, and logs what has changed."""
        faults, uncopied, copied = [], [], []
        for source, loss in self._sources:
            hold, causes = _hold_of(source), [f": {cause}." for each, cause in self._remote_faults if each == source]
            for address, report in self._reports.items():
                where = "" if self._state.planner.private else f" on node {address}"
                if hold in report.lost:
                    causes.append(f"{where}: {report.lost[hold]}")
                if why := report.uncopied.get(hold):
                    uncopied.append(f"{source.describe()} is not copied{where}: {why}. Do not rewrite its files.")
                if room := report.copied.get(hold):
                    copied.append(f"A copy of {source.describe()} takes {room}{where}. {COPY_ADVICE}")
            faults += [loss + cause for cause in causes if loss]
        for line in dict.fromkeys(faults + uncopied + copied):
            if line not in self._logged:
                log.log(logging.INFO if line in copied else logging.WARNING, "%s", line)
        self._logged = {*faults, *uncopied, *copied}
        if tuple(faults) != self._supervisor.source_faults:
            if not faults:
                log.info("Every source that a restart or a rollback needs can be read")
            self._supervisor.source_faults = tuple(faults)
            self._supervisor.revision.advance()


def _sources(state: DesiredState) -> list[tuple[Pinned, str]]:
    """Lists each source that may be read again, with what its loss means. The most needed comes first."""
    plan = state.plan
    sources: list[tuple[Pinned | None, str]] = [(plan.model.weights.source, NO_RESTART)]
    for name, each in plan.adapters.items():
        sources.append((each.adapter.source, f"A replica would restart without the adapter {name!r}"))
    sources += [(each.source, "") for each in plan.desired.spec.adapters]  # removed ones may have requests
    if state.pending:  # its operation reports its faults
        sources.append((state.pending.model.weights.source, ""))
    if state.previous:
        sources.append((state.previous.model.weights.source, "A rollback would fail"))
    return [(source, loss) for source, loss in sources if source and not isinstance(source, Dummy)]


def _hold_of(source: Pinned) -> str:
    return source.location.hold if isinstance(source, Located) else ""
