"""Defines the desired state: all that a restarted controller needs to serve as the last operation left things."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from shardline_cluster.checks.probe import Release, this_release
from shardline_cluster.control.planner import DeploymentPlan, Planner
from shardline_cluster.control.publisher import Listing
from shardline_cluster.control.startup import FirstStates
from shardline_cluster.nodes import cluster_size
from shardline_cluster.replica.placement import CPU_STEP_SECONDS, GPU_STEP_SECONDS, TOKEN_CORES, ReplicaConfig
from shardline_cluster.rolling_update import RankResults
from shardline_cluster.service import Service
from shardline_cluster.sizing.budget import Footprint
from shardline_cluster.sizing.nodes import Node
from shardline_cluster.state import ReplicaLimits
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_workers.checkpoints.saves.target import SaveRequest

PASSED_TO_GPU_RANKS = ("NCCL_", "TORCH_NCCL_")

Outcome = tuple[RankResults, dict[str, Any]]  # an operation's results and its summary


@dataclass
class DesiredState:
    """Holds a deployment's plan and replica count. Its controller writes it to the ledger after each operation."""

    planner: Planner  # it counts the epochs
    config: ReplicaConfig
    plan: DeploymentPlan
    limits: ReplicaLimits
    replicas: int
    asleep: bool = False
    paused: bool = False
    previous: DeploymentPlan | None = None  # the plan that a rollback returns to
    pending: DeploymentPlan | None = None  # the target of a change in progress; streams may have begun on it
    saving: SaveRequest | None = None  # a save in progress, whose files a restarted controller removes
    applied: tuple[str, Outcome] | None = None  # the id and outcome of the last operation that this state includes
    holding_nodes: set[str] = field(default_factory=set)  # the ids of the nodes that hold its local sources

    @classmethod
    def first(cls, service: Service, planner: Planner, plan: DeploymentPlan) -> "DesiredState":
        """Returns a new deployment's state. On a private Ray no cores are reserved, and no node is checked."""
        weights, limits = plan.desired.spec.weights, planner.first_limits
        gpus = weights.device != "cpu"
        cores, spans = (TOKEN_CORES, False) if planner.private else (plan.share.cores, plan.share.spans)
        step_seconds = planner.settings.step_timeout or (GPU_STEP_SECONDS if gpus else CPU_STEP_SECONDS)
        server: ServerState = service.read("server")
        config = ReplicaConfig(
            (cores,) * weights.tp,
            gpus,
            server.gpu_variables,
            spans,
            service.label,
            step_seconds,
            server.release,
            weights.pp,
            detached=not service.in_foreground,
        )
        return cls(planner, config, plan, limits, limits.least)

    def write(self, ledger: Service) -> None:
        ledger.write("server_id", self.planner.server_id)
        ledger.write("state", self)


@dataclass(frozen=True)
class ServerState:
    """Holds what the deployments share. Only the command that starts or replaces the server writes it."""

    settings: ServeSettings  # without the keys
    nodes: list[Node]  # what was free as the server started
    cluster_size: Footprint  # at that time
    gpu_variables: dict[str, str]
    release: Release | None  # the build that every node must have


# The ledger's "deployments" gives each one's settings by its id, in order. Those that the command started have None,
# and their id is their place in ServerState.settings, so a --replace that renames them need not write that entry.
Roster = dict[str, ServeSettings | None]


def listings(settings: ServeSettings, roster: Roster) -> list[Listing]:
    started = settings.deployments
    return [Listing(key, own or started[int(key)]) for key, own in roster.items()]


def write_first_state(service: Service, first: FirstStates) -> None:
    """Gives a new server's controller its state. The entry "deployments" comes last, and a router may wait for it."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(PASSED_TO_GPU_RANKS)}
    release = this_release() if first.settings.ray_address else None
    service.write("server", ServerState(_without_keys(first.settings), first.nodes, cluster_size(), variables, release))
    for index, (planner, plan) in enumerate(first.plans):
        DesiredState.first(service, planner, plan).write(service.of_deployment(str(index)))
    service.write("deployments", dict.fromkeys(map(str, range(len(first.plans)))))


def rename_models(service: Service, settings: ServeSettings) -> None:
    """Records the settings of a router that is to replace the running one. They may give the models other names."""
    listed = listings(settings, service.read("deployments"))
    names = [name for each in listed for name in each.settings.model_names]
    for each in listed:
        for name in service.of_deployment(each.id).read("state").plan.adapters.keys() & set(names):
            raise SetupError(f"--served-model-name {name} names an adapter. Remove that one first.")
    for name in {name for name in names if names.count(name) > 1}:
        raise SetupError(f"--served-model-name {name} names a model that was added. Remove that one first.")
    service.write("server", dataclasses.replace(service.read("server"), settings=_without_keys(settings)))


def _without_keys(settings: ServeSettings) -> ServeSettings:
    return replace(settings, api_key=None, admin_key=None)
