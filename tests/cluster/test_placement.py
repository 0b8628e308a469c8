"""Where ranks land on a real Ray cluster with declared GPUs: a node of two, and a node of three."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardline_cluster.connection import QUIET_WHEN_IDLE, private_environment, temporary_folder


@pytest.fixture(scope="module")
def seen():
    script = Path(__file__).with_name("gpu_placements.py")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    with temporary_folder() as folder, Path(folder, "out").open("w+") as out, Path(folder, "err").open("w+") as err:
        env = os.environ | private_environment(Path(folder)) | QUIET_WHEN_IDLE | token
        driver = psutil.Popen(
            [sys.executable, script], env=env | {"PYTHONPATH": str(script.parents[1])}, stdout=out, stderr=err
        )
        family = set()
        try:
            while driver.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    family |= set(driver.children(recursive=True))
                    driver.wait(0.5)
        finally:
            for process in (driver, *family):  # Ray's agents outlive their nodes
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        lines = [line for line in Path(out.name).read_text().splitlines() if line.startswith("{")]  # Ray prints too
        assert lines, Path(err.name).read_text()
        return json.loads(lines[-1])


def places(ranks):
    return sorted((rank["NODE"], *rank["gpus"]) for rank in ranks)


def test_replicas_that_start_together_are_each_packed_onto_a_node_with_a_gpu_for_each_rank(seen):
    assert places(seen["three"]) == [("large", "0"), ("large", "1"), ("large", "7")]
    assert places(seen["two"]) == [("small", "4"), ("small", "6")]


def test_a_rank_sees_its_neighbours_gpus_and_the_servers_nccl_variables(seen):
    assert {(rank["CUDA_VISIBLE_DEVICES"], rank["NCCL_DEBUG"]) for rank in seen["three"]} == {("1,0,7", "WARN")}


def test_each_stage_of_a_replica_that_fits_no_node_is_inside_one(seen):
    nodes = [rank["NODE"] for rank in seen["stages"]]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]


def test_a_replica_grows_on_its_own_node(seen):
    assert places(seen["grown"]) == places(seen["two"][1:])


def test_a_replica_that_fits_no_node_spans_two_on_gpus_that_others_gave_up(seen):
    assert places(seen["spread"]) == places([*seen["three"][1:], seen["two"][1]])


def test_too_few_gpus_are_named_and_nothing_stays_reserved(seen):
    assert "did not have 6 free GPUs" in seen["refusal"]
    assert set(seen["groups"]) == {"REMOVED"}


def test_a_rank_outlives_its_controllers_restart_but_not_its_end(seen):
    assert seen["orphan"] == [True, False]
