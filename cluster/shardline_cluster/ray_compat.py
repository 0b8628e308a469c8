"""Holds every use of Ray's private names. tests/cluster/test_ray_compat.py fails when Ray renames one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import function_manager, node, services, state, utils, worker
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_list, _internal_kv_put

# A raylet needs a process for each agent, which ends with its input. It waits for each port that is not -1.
IDLE_AGENT = '/bin/sh -c "read line"'
RAYLET_FLAGS = {
    "num_prestart_python_workers": "0",
    "dashboard_agent_command": IDLE_AGENT,
    **dict.fromkeys(("metrics-agent-port", "metrics_export_port", "dashboard_agent_listen_port"), "-1"),
}
NO_RUNTIME_ENVS = {"runtime_env_agent_command": IDLE_AGENT, "runtime_env_agent_port": "-1"}

# The key-value store in the memory of Ray's head.
kv_get, kv_put, kv_delete, kv_list = _internal_kv_get, _internal_kv_put, _internal_kv_del, _internal_kv_list
free_resources: Callable[[], dict[str, dict[str, float]]] = state.available_resources_per_node
cpu_quota = utils.get_num_cpus
HEAD = HEAD_NODE_RESOURCE_NAME  # a resource that only the head has


@contextmanager
def without_unused_services(runtime_envs: bool = True) -> Iterator[None]:
    """Keeps `ray.init` from starting what a private Ray does not use, and from waiting for it. It has no such option.

    That is an autoscaler, a dashboard and its agent, a log relay, a worker for each core, and without `runtime_envs`
    the agent that prepares those.
    """
    start = services.start_ray_process
    get_node: Callable[[str, str], Any] = services.get_node
    flags = RAYLET_FLAGS | ({} if runtime_envs else NO_RUNTIME_ENVS)

    def start_leaner(command: list[str], *arguments: Any, **options: Any) -> Any:
        if command[0] == services.RAYLET_EXECUTABLE:
            command = [*command, *(f"--{name}={value}" for name, value in flags.items())]  # the last one counts
        return start(command, *arguments, **options)

    def get_node_promptly(address: str, node_id: str) -> Any:
        """Polls for the raylet, since Ray waits a whole second if it has not registered at the first look."""
        table, deadline = state.GlobalState(), time.monotonic() + 1
        table._initialize_global_state(services._get_gcs_client_options(address))
        while not table.node_table() and time.monotonic() < deadline:
            time.sleep(0.02)
        table.disconnect()
        return get_node(address, node_id)

    with (
        patch.multiple(node.Node, start_monitor=_nothing, start_api_server=_nothing, start_log_monitor=_nothing),
        patch.multiple(services, start_ray_process=start_leaner, get_node=get_node_promptly),
        patch.object(utils, "get_dashboard_dependency_error", ImportError),  # which would import its libraries
    ):
        yield


def silence_worker_errors() -> None:
    """Suppresses two of Ray's error messages, which would mislead an operator."""
    patch.object(worker, "print_to_stdstream", _nothing).start()  # it blames memory for any actor that is killed
    function_manager.logger.disabled = True  # it cannot import another version's actors, whose handles work anyway


def find_local_cluster() -> str:
    """Returns the address of the Ray that runs on this machine, or raises ConnectionError."""
    return str(services.get_ray_address_from_environment("auto", None))


def log_folder() -> Path:
    this_node: Any = worker.global_worker.node
    return Path(this_node.get_logs_dir_path())


def live_jobs() -> set[str]:
    return {job["JobID"] for job in state.jobs() if not job["IsDead"]}


def has_ended(actor_id: str) -> bool:
    """Says whether an actor is dead, and Ray will not restart it. The head may have forgotten one that is."""
    return bool(state.actors(actor_id).get("State", "DEAD") == "DEAD")


async def until_started(actor: Any) -> None:
    await actor.__ray_ready__.remote()


def _nothing(*_: object, **__: object) -> None:
    pass
