"""Finds a server's named actors, and keeps its ledger: the state in Ray's head that restarted actors read.

Import it only once `connection.connect` has run.
"""

import contextlib
import pickle
import time
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from cryptography.fernet import Fernet
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline_cluster import ray_compat
from shardline_cluster.replica.actor import end_ranks
from shardline_cluster.replica.placement import release_groups
from shardline_core.errors import SetupError

NAMESPACE = "shardline"
ROUTER, CONTROLLER = "router", "supervisor"  # the names by which any version can find and stop another's service
FOREGROUND = "@"  # with its job's id, the name of a server that ends with its command; no --name can have it
ANSWER_SECONDS = 30  # which is enough for Ray to restart an actor


class NameTaken(SetupError):
    """Reports that another command has started a service of that name."""


def router_part(number: int) -> str:
    """Names the actor of one of several routers. ROUTER is then their coordinator."""
    return f"{ROUTER} {number}"


def node_address() -> str:
    return str(ray.util.get_node_ip_address())


def was_restarted() -> bool:
    """Says whether Ray has restarted the calling actor."""
    with warnings.catch_warnings(action="ignore"):  # Ray's own use of something that it has deprecated
        return bool(ray.get_runtime_context().was_current_actor_reconstructed)


def _named_actors() -> list[tuple[str, str, str]]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return [each["name"].rpartition("/") for each in actors if each["namespace"] == NAMESPACE]


def service_names() -> list[str]:
    names = _named_actors()
    return sorted({name for name, _, part in names if part in (ROUTER, CONTROLLER) and not name.startswith(FOREGROUND)})


@dataclass(frozen=True)
class Service:
    """Names one server, foreground or detached, on a Ray cluster. Its methods block."""

    name: str
    # A killed foreground server cannot delete its ledger, which holds credentials, so that one is encrypted.
    key: bytes | None = field(default=None, repr=False)
    folder: str = ""  # of the ledger, in which `read`, `write` and `forget` work

    @classmethod
    def of_this_job(cls) -> "Service":
        """Names a foreground server. It also deletes the ledgers that killed ones have left on the cluster."""
        names = {key.decode().partition("/")[0] for key in ray_compat.kv_list(FOREGROUND, namespace=NAMESPACE)}
        for name in names - {FOREGROUND + job for job in ray_compat.live_jobs()}:
            cls(name).forget()
        return cls(FOREGROUND + ray.get_runtime_context().get_job_id(), Fernet.generate_key())

    def of_deployment(self, deployment_id: str) -> "Service":
        """Returns the same service, with that deployment's part of the ledger."""
        return replace(self, folder=f"deployment {deployment_id}/")

    @property
    def in_foreground(self) -> bool:
        return self.name.startswith(FOREGROUND)

    @property
    def label(self) -> str:
        return f"{NAMESPACE}/{self.name}"

    def options(self, part: str) -> dict[str, Any]:
        """Returns the options of a named actor, which Ray restarts on this node or on the next with its address.

        One on the head goes to the next head, whatever address that has.
        """
        this_node = ray.get_runtime_context().get_node_id()
        on_head = any(node["NodeID"] == this_node and ray_compat.HEAD in node["Resources"] for node in ray.nodes())
        return {
            "name": f"{self.name}/{part}",
            "namespace": NAMESPACE,
            "lifetime": None if self.in_foreground else "detached",
            "max_restarts": -1,
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(this_node, soft=True),
            "resources": {ray_compat.HEAD if on_head else f"node:{node_address()}": 0.0001},
        }

    def read(self, entry: str) -> Any:
        data = ray_compat.kv_get(f"{self.name}/{self.folder}{entry}", namespace=NAMESPACE)
        return data and pickle.loads(Fernet(self.key).decrypt(data) if self.key else data)

    def write(self, entry: str, value: object) -> None:
        data = Fernet(self.key).encrypt(pickle.dumps(value)) if self.key else pickle.dumps(value)
        ray_compat.kv_put(f"{self.name}/{self.folder}{entry}", data, namespace=NAMESPACE)

    def has(self, part: str) -> bool:
        return self._actor(part) is not None

    def start_router(self, router: type, launch: bytes) -> None:
        """Starts the detached router. Its name acts as a lock: of two concurrent starts, one gets NameTaken."""
        actor_class: Any = ray.remote(router)
        try:
            actor_class.options(**self.options(ROUTER)).remote(launch)
        except ValueError as error:
            raise NameTaken(f"Another command has just started the service {self.name}.") from error

    def ask_router(self, drain: bool) -> Any:
        """Returns the router's report, or None if no router answers. With `drain`, the router also begins to stop."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while (left := deadline - time.monotonic()) > 0 and (router := self._actor(ROUTER)):
            with contextlib.suppress(RayError, GetTimeoutError):
                return ray.get((router.drain if drain else router.report).remote(), timeout=left)
            time.sleep(0.2)
        return None

    def end(self, part: str) -> None:
        if actor := self._actor(part):
            ray.kill(actor, no_restart=True)
        deadline = time.monotonic() + ANSWER_SECONDS
        while self.has(part) and time.monotonic() < deadline:
            time.sleep(0.05)

    def end_routers(self) -> None:
        """Ends the routers that a coordinator has started."""
        for name, _, part in _named_actors():
            if name == self.name and part.startswith(f"{ROUTER} "):
                self.end(part)

    def free_ranks(self) -> None:
        self.end(CONTROLLER)
        end_ranks(self.label)
        release_groups(self.label)

    def remove(self) -> None:
        """Kills the actors and deletes the ledger. The router goes first, or it would start another controller."""
        self.end(ROUTER)
        self.end_routers()
        self.free_ranks()
        self.forget()

    def forget(self) -> None:
        """Deletes the ledger."""
        ray_compat.kv_delete(f"{self.name}/{self.folder}", del_by_prefix=True, namespace=NAMESPACE)

    def _actor(self, part: str) -> Any:
        with contextlib.suppress(ValueError):
            return ray.get_actor(f"{self.name}/{part}", NAMESPACE)
        return None
