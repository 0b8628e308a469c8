"""Keeps the replicas running: each has a monitor, which loads the desired weights and restarts it when it fails."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice

from msgspec.structs import replace

from shardline_cluster.checks.checker import NodeChecker
from shardline_cluster.replica.placement import Commons, CorePlacement, GpuPlacement, ReplicaConfig
from shardline_cluster.replica.ranks import Ranks
from shardline_cluster.replica.record import ReplicaRecord
from shardline_cluster.replica.replica import FAULTS, Replica
from shardline_cluster.replica.rpc import RpcFailed
from shardline_cluster.revision import ProgressTracker, Revision
from shardline_cluster.sizing.budget import Footprint
from shardline_cluster.state import EpochSpec, ReplicaState, Role
from shardline_core.admin.record import Progress

LONGEST_BACKOFF_SECONDS = 60.0  # a replica that lived this long is restarted at once
HANDOVER_SECONDS = 2.0  # a restart leaves the cores this long to the replicas that recompute its streams
_INITIALS: dict[Role, str] = {"decode": "r", "prefill": "p"}


class ReplicaSet:
    """Holds the replicas' monitors and the state that they work toward. Each monitor runs as an asyncio task."""

    def __init__(
        self, desired: EpochSpec, asleep: bool, config: ReplicaConfig, commons: Commons, revision: Revision
    ) -> None:
        self.desired, self.asleep, self.config, self.revision = desired, asleep, config, revision
        self.checker = NodeChecker(config.release, desired.spec.weights.source, revision)
        self.stable = asyncio.Event()  # clear while the desired state may be about to change
        self.stable.set()
        self.known: dict[int, EpochSpec] = {}  # by epoch, the other weights that an adopted replica may run
        self._commons = commons
        self._tasks: dict[ReplicaMonitor, asyncio.Task[None]] = {}
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def __iter__(self) -> Iterator["ReplicaMonitor"]:
        return iter(sorted(self._tasks, key=lambda monitor: (monitor.role, int(monitor.name[1:]))))

    def __len__(self) -> int:
        return len(self._tasks)

    async def watch(self) -> None:
        """Waits until a monitor fails, and raises its error."""
        raise await self._errors.get()

    def live(self) -> list[Replica]:
        return [monitor.replica for monitor in self if monitor.replica and not monitor.replica.ranks.failure.done()]

    def of_role(self, role: Role) -> list["ReplicaMonitor"]:
        return [monitor for monitor in self if monitor.role == role]

    def grow_to(self, wanted: Mapping[Role, int]) -> list["ReplicaMonitor"]:
        """Starts the replicas that each role lacks, under the lowest names that are free."""
        taken, monitors = {monitor.name for monitor in self._tasks}, []
        for role, number in wanted.items():
            names = (name for index in count() if (name := f"{_INITIALS[role]}{index}") not in taken)
            lacking = max(0, number - len(self.of_role(role)))
            monitors += [ReplicaMonitor(name, role, self) for name in islice(names, lacking)]
        for monitor in monitors:
            self._run(monitor)
        return monitors

    def adopt(self, records: list[ReplicaRecord], wanted: Mapping[Role, int], known: Iterable[EpochSpec]) -> None:
        """Takes over as many of a dead supervisor's replicas as are wanted. They may also run any `known` weights."""
        self.known = {each.epoch: each for each in known}
        for role, number in wanted.items():
            for record in [each for each in records if each.state.role == role][:number]:
                self._run(ReplicaMonitor(record.state.id, role, self, record))

    def choose_removals(self, wanted: Mapping[Role, int]) -> list["ReplicaMonitor"]:
        """Chooses each role's surplus replicas: first those that do not serve, and then the highest-numbered."""
        return [
            monitor
            for role, number in wanted.items()
            for monitor in sorted(self.of_role(role), key=lambda monitor: not monitor.serves)[number:]
        ]

    async def remove(self, monitor: "ReplicaMonitor") -> None:
        task = self._tasks.pop(monitor)
        task.cancel()
        await asyncio.wait([task])

    def new_replica(self, name: str) -> Replica:
        """Makes a replica with no ranks yet. If none is live, the first may share cores that others have reserved."""

        def needed() -> bool:
            return not self.live() and next(iter(self)).name == name

        config, nodes, commons = self.config, self.checker, self._commons
        placement = (
            GpuPlacement(config, nodes, commons.gpu_turn, commons.several)
            if config.gpus
            else CorePlacement(config, nodes, needed, commons, Footprint.of_replica(self.desired.spec).memory_bytes)
        )
        return Replica(name, Ranks(placement, config.step_seconds), self.revision)

    async def stable_state(self) -> tuple[EpochSpec, bool]:
        """Waits until no change is under way, and returns the desired state and whether the server sleeps."""
        while not self.stable.is_set():
            await self.stable.wait()
        return self.desired, self.asleep

    def _run(self, monitor: "ReplicaMonitor") -> None:
        self._tasks[monitor] = asyncio.create_task(monitor.run())
        self._tasks[monitor].add_done_callback(self._ended)

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._errors.put_nowait(error)


class ReplicaMonitor:
    """Keeps one replica running: it restarts the replica, with backoff, whenever it fails."""

    def __init__(self, name: str, role: Role, owner: ReplicaSet, adopting: ReplicaRecord | None = None) -> None:
        self.name, self.role = name, role
        self.adopting = adopting  # until those ranks have answered, or have failed to
        self._owner = owner
        self._progress = ProgressTracker(owner.revision)
        self._failed = False
        self._restarts = adopting.state.restarts if adopting else 0
        self._backoff = 0.0
        self.error: str | None = None  # why it last failed
        self.failed_starts = 0  # since it last served
        self.leaving = False
        self.placement_seconds: float | None = None  # how long its first start waits for room
        self.replica: Replica | None = None  # while its rank 0 runs

    @property
    def serves(self) -> bool:
        return bool(self.replica and self.replica.accepting and not self.replica.ranks.failure.done())

    async def run(self) -> None:
        """Runs the replica and restarts it after each failure, until this task is cancelled."""
        while True:
            began, replica = time.monotonic(), self._owner.new_replica(self.name)
            try:
                await self._run_until_failure(replica)
            except FAULTS as fault:
                cause = str(fault)
            finally:
                self.replica = self.adopting = None
                replica.ranks.end()
            self.failed_starts = 0 if replica.has_served else self.failed_starts + 1
            if time.monotonic() - began > LONGEST_BACKOFF_SECONDS:
                self._backoff = 0.0
            await self._back_off(cause, HANDOVER_SECONDS * any(each.serves for each in self._owner))

    def record(self) -> ReplicaRecord | None:
        """Returns what another supervisor would need to adopt the replica, unless it has yet to load its weights."""
        if not self.replica:
            return self.adopting
        if (state := self.describe()).state not in ("ready", "draining", "asleep"):
            return None
        ranks = self.replica.ranks
        return ReplicaRecord(replace(state, leaving=False), tuple(ranks.processes[: ranks.usable]), ranks.group_ids)

    def describe(self) -> ReplicaState:
        if self.adopting:
            return self.adopting.state
        state = ReplicaState(
            id=self.name,
            state="failed" if self._failed else "starting",
            version=self._owner.desired.spec.version,
            tp=self._owner.desired.spec.weights.tp,
            pp=self._owner.desired.spec.weights.pp,
            role=self.role,
            progress=self._progress.current,
            error=self.error,
            restarts=self._restarts,
            leaving=self.leaving,
        )
        return self.replica.describe(state, self._owner.asleep) if self.replica else state

    async def _run_until_failure(self, replica: Replica) -> None:
        desired, asleep = await self._owner.stable_state()
        if self.adopting:
            await replica.ranks.adopt(self.adopting)
            await replica.adopt(desired, asleep, self._owner.known)
        else:
            self._progress.set(Progress("waiting for a place"))
            await replica.ranks.grow(desired.spec.weights, self.placement_seconds)
        self.replica, self.placement_seconds, self.adopting = replica, None, None
        self._progress.set(None)
        # Ranks whose source cannot be read stay up, so that an operator can load another into them.
        while cause := await replica.ranks.unless_failed(self._load(replica)):
            self.failed_starts += 1
            await replica.ranks.unless_failed(self._back_off(cause))
        await replica.ranks.unless_failed(asyncio.Event().wait())

    async def _load(self, replica: Replica) -> str | None:
        """Loads the desired weights. Returns the cause if they could not be read."""
        async with replica.lock:
            desired, asleep = await self._owner.stable_state()
            if asleep or replica.current:
                return None
            replica.has_served = False
            replica.loading = asyncio.create_task(replica.stage(desired, self._progress, direct=True))
            try:
                await replica.loading
            except (RpcFailed, asyncio.CancelledError) as fault:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                await replica.release_unused(desired)
                return str(fault) or "a forced change interrupted its start"
            self._progress.set(Progress("warming up"))
            await replica.swap()
            await replica.release_unused(desired)
            await replica.resume()
            self._progress.set(None)
            self.failed_starts = 0
            return None

    async def _back_off(self, cause: str, least_seconds: float = 0) -> None:
        self._failed, self.error = True, cause
        self._progress.set(None)
        await asyncio.sleep(max(self._backoff, least_seconds))
        self._backoff = min(2 * self._backoff + 0.5, LONGEST_BACKOFF_SECONDS)
        self._failed, self._restarts = False, self._restarts + 1
        self._owner.revision.advance()
