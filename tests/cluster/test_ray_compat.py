"""Ray's private names: that they still exist, and that only ray_compat.py uses them."""

import re
from pathlib import Path

import ray
from ray._private import function_manager, node, services, worker

from shardline_cluster import ray_compat
from shardline_cluster.connection import QUICK_RETRIES, QUIET_WHEN_IDLE
from shardline_cluster.priority import NICENESS

ROOT = Path(__file__).parents[2]


def test_ray_still_has_the_names_that_are_looked_up_only_when_used(monkeypatch):
    """Importing ray_compat has checked the others."""
    monkeypatch.setattr(worker, "print_to_stdstream", worker.print_to_stdstream)  # so that it is put back
    monkeypatch.setattr(function_manager.logger, "disabled", False)
    ray_compat.silence_worker_errors()
    start_monitor = node.Node.start_monitor
    with ray_compat.without_unused_services():
        assert node.Node.start_monitor is not start_monitor
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    assert ray_compat.find_local_cluster() == services.get_ray_address_from_environment("auto", None) == "127.0.0.1:1"
    assert hasattr(worker.global_worker, "node") and callable(node.Node.get_logs_dir_path)
    assert callable(ray_compat.state.jobs)
    assert callable(ray.remote(type("Actor", (), {})).__ray_ready__)


def test_ray_still_reads_the_undocumented_variables():
    raylet = Path(services.RAYLET_EXECUTABLE).read_bytes()
    assert [name for name in (*QUIET_WHEN_IDLE, *QUICK_RETRIES, NICENESS) if name.encode() + b"\0" not in raylet] == []
    assert [name for name in ray_compat.RAYLET_FLAGS | ray_compat.NO_RUNTIME_ENVS if not has_flag(raylet, name)] == []


def has_flag(program, name):
    return name.replace("-", "_").encode() + b"\0" in program


def test_no_other_source_file_uses_a_private_name():
    private = re.compile(r"\bray\.(_|experimental)|from ray import _|__ray_")
    files = [file for file in ROOT.glob("*/shardline*/**/*.py") if private.search(file.read_text())]
    assert [file.name for file in files] == ["ray_compat.py"]
