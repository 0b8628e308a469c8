"""Holds every use of Ray's private names. tests/cluster/test_ray_compat.py fails when Ray renames one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._private import function_manager, node, services, state, utils, worker
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_list, _internal_kv_put

# The key-value store in the memory of Ray's head.
kv_get, kv_put, kv_delete, kv_list = _internal_kv_get, _internal_kv_put, _internal_kv_del, _internal_kv_list
free_resources: Callable[[], dict[str, dict[str, float]]] = state.available_resources_per_node
cpu_quota = utils.get_num_cpus


def without_unused_services() -> AbstractContextManager[Any]:
    """Keeps `ray.init` from starting an autoscaler, a dashboard and a log relay. It has no option for that."""
    return patch.multiple(node.Node, start_monitor=_nothing, start_api_server=_nothing, start_log_monitor=_nothing)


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


async def until_started(actor: Any) -> None:
    await actor.__ray_ready__.remote()


def _nothing(*_: object, **__: object) -> None:
    pass
