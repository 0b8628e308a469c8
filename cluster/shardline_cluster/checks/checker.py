"""Checks the nodes, and tracks those that must get no ranks. Import it only once `connection.connect` has run."""

import asyncio
import pickle
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster.blocking import off_loop
from shardline_cluster.checks.probe import MODEL_FAULT, Release, new_probe
from shardline_cluster.revision import Revision
from shardline_cluster.state import NodeFault, OperationFailed
from shardline_core.errors import SetupError, first_line
from shardline_workers.checkpoints.sources.pinned import Sent, Source

PROBE_SECONDS = 180
LOOK_SECONDS = 3  # for nodes that have joined
RECHECK_SECONDS = 15  # for nodes that may have been repaired
MOST_NAMED = 8


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def nodes_with(resource: str) -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]


async def check_nodes(node_ids: Iterable[str], release: Release, source: Source) -> list[NodeFault]:
    """Checks the nodes concurrently, each in a new process, so that it sees what is installed now."""
    asked = release.version, release.code, pickle.dumps(source)

    async def check(node_id: str) -> str | None:
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        task = _probe().options(scheduling_strategy=there).remote(*asked)
        try:
            cause: str | None = await asyncio.wait_for(task, PROBE_SECONDS)
            return cause
        except TimeoutError:
            ray.cancel(task, force=True)
            return f"it did not finish its check in {PROBE_SECONDS} s. Is its disk or network stuck?"
        except RayError as error:
            return f"Ray could not run its check: {first_line(getattr(error, 'cause', error))}"

    wanted = sorted(set(node_ids) - {""})  # a placement group has no id for a node that it has just lost
    causes = dict(zip(wanted, await asyncio.gather(*map(check, wanted)), strict=True))
    return [
        NodeFault(node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"], cause.rstrip("."))
        for node in sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"])
        if node["Alive"] and (cause := causes.get(node["NodeID"]))
    ]


def describe_faults(faults: Iterable[NodeFault]) -> str:
    lines = [f"{fault}." for fault in faults]
    more = [f"{len(lines) - MOST_NAMED} more node(s) are at fault."] * (len(lines) > MOST_NAMED)
    return " ".join(lines[:MOST_NAMED] + more)


class NodeChecker:
    """Tracks which nodes are faulty. With no `release`, as on a private Ray, every node passes."""

    def __init__(self, release: Release | None, source: Source, revision: Revision) -> None:
        self._release = release
        self.source = source  # of the model that is served
        self._revision = revision
        self._checked: dict[str, float] = {}  # when, by node
        self.faults: dict[str, NodeFault] = {}

    @property
    def avoided(self) -> frozenset[str]:
        return frozenset(self.faults)

    def explain(self) -> str:
        """Describes the faulty nodes, as the ending of a message about a lack of room."""
        return f" {describe_faults(self.faults.values())}" if self.faults else ""

    async def watch(self, resource: str) -> None:
        """Checks each node as it joins, and checks faulty ones again until they are repaired."""
        while self._release:
            await asyncio.sleep(LOOK_SECONDS)
            nodes, stale = await off_loop(nodes_with, resource), time.monotonic() - RECHECK_SECONDS
            self._checked = {node: self._checked[node] for node in nodes if node in self._checked}
            due = [node for node in self.faults if self._checked.get(node, stale) <= stale]  # or gone
            if due := due + [node for node in nodes if node not in self._checked]:
                await self.check(due)

    async def check(self, node_ids: Iterable[str]) -> bool:
        """Checks those nodes again, and returns whether all passed."""
        if not self._release:
            return True
        nodes, source = set(node_ids), self.source
        self._checked |= dict.fromkeys(nodes, time.monotonic())
        found = await check_nodes(nodes, self._release, source)
        if any(fault.cause.startswith(MODEL_FAULT) for fault in found) and not await off_loop(_is_readable, source):
            # No node is to blame for a source that has gone, and ranks must start, for another to be loaded into them.
            found = [fault for fault in found if not fault.cause.startswith(MODEL_FAULT)]
        others = {node: fault for node, fault in self.faults.items() if node not in nodes}
        if (faults := others | {fault.node_id: fault for fault in found}) != self.faults:
            self.faults = faults
            self._revision.advance()
        return not found

    async def require(self, node_ids: Iterable[str], source: Source) -> None:
        """Raises OperationFailed unless all those nodes can read the source that is to replace the served one."""
        if isinstance(source, Sent):  # a check would take longer than the update, whose ranks report the same faults
            return
        if self._release and source != self.source and (found := await check_nodes(node_ids, self._release, source)):
            raise OperationFailed(describe_faults(found), conflict=True)


@cache
def _probe() -> Any:
    """Makes the remote function only once, since Ray's head keeps a copy of each."""
    return ray.remote(num_cpus=0, max_retries=0, max_calls=1)(new_probe())


def _is_readable(source: Source) -> bool:
    try:
        source.check_unchanged()
    except SetupError:
        return False
    return True
