"""Logs what happens to the replicas. On a terminal, their progress goes to bars instead."""

import logging
from typing import Protocol

from msgspec.structs import replace

from shardline_cluster.sizing.nodes import GIB
from shardline_cluster.state import ClusterState, NodeFault, RankState, ReplicaState
from shardline_core.admin.record import Progress
from shardline_router.metrics.trace import followed_model

log = logging.getLogger("shardline")

_SPANNING = (
    "\n  Warning: it spans {} nodes. Every layer of every step crosses the network twice, which is much slower than "
    "one node, and is not authenticated. Prefer a --tp that fits one node, with --pp or more replicas"
)


class ProgressBars(Protocol):
    """Draws progress on a terminal. The command line implements it."""

    def show(self, bars: dict[str, Progress]) -> None:
        """Shows exactly these bars, by name. Each `stage` is a whole label."""


class SharedBars:
    """Draws the bars of all the models together. Each model's task shows only its own."""

    def __init__(self, bars: ProgressBars) -> None:
        self._bars = bars
        self._shown: dict[str, dict[str, Progress]] = {}  # by model

    def show(self, bars: dict[str, Progress]) -> None:
        self._shown[followed_model.get()] = bars
        self._bars.show(
            {
                f"{model}/{name}": replace(bar, stage=f"{model}: {bar.stage}") if len(self._shown) > 1 else bar
                for model, own in self._shown.items()
                for name, bar in own.items()
            }
        )


class ReplicaLog:
    """Logs each change in the replicas' states once."""

    def __init__(self, first: ClusterState, bars: ProgressBars | None, generates: bool = True) -> None:
        """Starts from the `first` state, since earlier restarts were for an earlier router to show."""
        self._bars, self._generates = bars, generates
        self._said: dict[str, str] = {}
        self._failures = {replica.id: replica.restarts for replica in first.replicas}
        self._faults: dict[str, NodeFault] = {}

    def show(self, state: ClusterState) -> None:
        bars: dict[str, Progress] = {}
        self._show_faults({fault.node_id: fault for fault in state.node_faults})
        for name in self._failures.keys() - {replica.id for replica in state.replicas}:
            self._forget(name)
        for replica in state.replicas:
            # A failure is counted rather than watched for, since the restart may already have begun.
            failures = replica.restarts + (replica.state == "failed")
            if failures > self._failures.get(replica.id, 0):
                log.error("Replica %s failed and will restart: %s", replica.id, replica.error)
            self._failures[replica.id] = failures  # a new supervisor counts from 0
            if replica.state == "ready" and not state.progress:  # during a change it also holds other weights
                self._show_ready(replica)
            elif replica.state == "asleep":
                self._say(replica.id, "is asleep")
            elif replica.progress:
                stage, done, total = replica.progress.stage, replica.progress.done, replica.progress.total
                what = f"is {stage} {total / 1e6:,.0f} MB" if stage == "downloading" and total else f"is {stage}"
                if self._bars:
                    self._said.pop(replica.id, None)
                    bars[replica.id] = Progress(f"Replica {replica.id} {what}", done, total)
                else:
                    self._say(replica.id, f"{what}: {done * 4 // total * 25}%" if total else what)
        if self._bars:
            self._bars.show(bars)

    def _show_faults(self, faults: dict[str, NodeFault]) -> None:
        for node, fault in faults.items():
            if self._faults.get(node) != fault:
                log.error("%s. It gets no ranks until it is repaired", fault)
        for node in self._faults.keys() - faults.keys():
            log.info("Node %s is repaired, or has left the cluster", self._faults[node].address)
        self._faults = faults

    def _forget(self, name: str) -> None:
        self._say(name, "is removed")
        del self._failures[name], self._said[name]

    def _show_ready(self, replica: ReplicaState) -> None:
        megabytes = sum(rank.weight_bytes for rank in replica.ranks) / 1e6
        threads = f"{replica.ranks[0].threads} thread(s) a rank"
        held = f"{megabytes:,.0f} MB of weights"
        held += f", a KV cache of {replica.kv_cache_tokens} tokens" if self._generates else ""
        held += f" ({replica.window_cache_tokens} in sliding layers)" if replica.window_cache_tokens else ""
        budgets = "".join(_budget(rank) for rank in replica.ranks)
        stages = [[rank for rank in replica.ranks if rank.stage == stage] for stage in range(replica.pp)]
        budgets += "".join(map(_stage, stages)) if replica.pp > 1 and all(stages) else ""
        spanning = replica.nodes > 1 and (
            replica.pp == 1 or any(len({rank.node for rank in own}) > 1 for own in stages)
        )
        warnings = _SPANNING.format(replica.nodes) if spanning else ""
        warnings += "".join(f"\n  It serves without an adapter: {why}" for why in replica.unusable_adapters.values())
        sizes = f"TP {replica.tp}" + f", PP {replica.pp}" * (replica.pp > 1)
        line = f"is ready: {replica.backend}, {sizes}, {threads}, {held}, version {replica.version}"
        self._say(replica.id, line + budgets + warnings, varying=threads)  # the threads follow the other models' load

    def _say(self, name: str, line: str, varying: str = "") -> None:
        """Logs a line, unless the replica's last one was the same apart from its `varying` part."""
        if self._said.get(name) != (gist := line.replace(varying, "")):
            self._said[name] = gist
            log.info("Replica %s %s", name, line)


def _stage(ranks: list[RankState]) -> str:
    (first, last), nodes = ranks[0].layers, ", ".join(dict.fromkeys(rank.node for rank in ranks))
    return f"\n  Stage {ranks[0].stage}: layers {first} to {last}, on {nodes}"


def _budget(rank: RankState) -> str:
    if (budget := rank.budget) is None:
        return ""
    parts = {"weights": budget.weight_bytes, "KV": budget.kv_bytes, "workspace": budget.workspace_bytes}
    spent = ", ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())
    return f"\n  rank {rank.rank}, {rank.device} on {rank.node}: {spent}, of {budget.total_bytes / GIB:.2f} GiB"
