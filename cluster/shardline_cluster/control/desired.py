"""Defines the desired state: all that a restarted controller needs to serve as the last operation left things."""

import os
from dataclasses import dataclass, field
from typing import Any

from shardline_cluster.checks.probe import this_release
from shardline_cluster.control.planner import DeploymentPlan, Planner
from shardline_cluster.replica.placement import CPU_STEP_SECONDS, GPU_STEP_SECONDS, TOKEN_CORES, ReplicaConfig
from shardline_cluster.rolling_update import RankResults
from shardline_cluster.service import Service
from shardline_cluster.state import ReplicaLimits
from shardline_workers.checkpoints.saves.target import SaveRequest

PASSED_TO_GPU_RANKS = ("NCCL_", "TORCH_NCCL_")

Outcome = tuple[RankResults, dict[str, Any]]  # an operation's results and its summary


@dataclass
class DesiredState:
    """Holds the plan and the replica count. The controller writes it to the ledger after each operation."""

    planner: Planner  # it counts the epochs
    config: ReplicaConfig
    plan: DeploymentPlan
    limits: ReplicaLimits
    replicas: int
    asleep: bool = False
    previous: DeploymentPlan | None = None  # the plan that a rollback returns to
    pending: DeploymentPlan | None = None  # the target of a change in progress; streams may have begun on it
    saving: SaveRequest | None = None  # a save in progress, whose files a restarted controller removes
    applied: tuple[str, Outcome] | None = None  # the id and outcome of the last operation that this state includes
    holding_nodes: set[str] = field(default_factory=set)  # the ids of the nodes that hold its local sources


def write_first_state(service: Service, planner: Planner, plan: DeploymentPlan) -> None:
    """Gives a new server's controller its state. On a private Ray no cores are reserved, and no node is checked."""
    weights, limits = plan.desired.spec.weights, planner.first_limits
    gpus = weights.device != "cpu"
    environment = {name: value for name, value in os.environ.items() if name.startswith(PASSED_TO_GPU_RANKS)}
    cores, spans = (TOKEN_CORES, False) if planner.private else (plan.share.cores, plan.share.spans)
    step_seconds = planner.settings.step_timeout or (GPU_STEP_SECONDS if gpus else CPU_STEP_SECONDS)
    release = None if planner.private else this_release()
    config = ReplicaConfig((cores,) * weights.tp, gpus, environment, spans, service.label, step_seconds, release)
    service.write("server_id", planner.server_id)
    service.write("state", DesiredState(planner, config, plan, limits, limits.least))
