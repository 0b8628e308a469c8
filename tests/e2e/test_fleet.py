"""Ranks that die or stall, and a number of replicas that changes, under open streams."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import chaos
from serving import Server, alive, wait_until
from shardline import OperationError
from traffic import Reader, ask, endless_stream, outlive


@pytest.fixture(scope="module")
def running(long_model):
    flags = ["--replicas", 2, "--tp", 2, "--max-running", 8, "--kv-cache-tokens", 1 << 17, "--scale-down-seconds", 2]
    with Server(long_model, *flags) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.wait_until_ready()
    assert "Traceback" not in running.log


def replicas(server):
    return [replica["id"] for replica in server.status()["replicas"]]


@pytest.mark.parametrize(
    ("sent", "replica", "rank", "cause"),
    [(signal.SIGKILL, 0, 1, "died"), (signal.SIGSTOP, 1, 1, ".* stopped"), (signal.SIGSTOP, 0, 0, ".* stopped")],
    ids=["kill", "stop-follower", "stop-leader"],
)
def test_streams_outlive_a_rank_and_its_replica_returns(server, sent, replica, rank, cause):
    ranks = server.ranks(replica)
    outlive(server, lambda: ranks[rank].send_signal(sent))
    server.wait_for_log(f"Replica r{replica} failed and will restart: rank {rank} {cause}")
    wait_until(lambda: not any(map(alive, ranks)))


def test_a_replica_that_is_removed_hands_its_streams_over_and_does_not_wait_for_them(server):
    server.admin.reshard(1)
    leaving, failovers = server.ranks(1), server.status()["failovers"]
    outlive(server, lambda: server.admin.scale(1, drain_seconds=3600), by="handovers")
    assert server.status()["failovers"] == failovers
    assert (replicas(server), "raylet" in server.log) == (["r0"], False)
    wait_until(lambda: not any(map(alive, leaving)))


def test_streams_wait_for_the_only_replica_while_health_fails(server):
    server.admin.scale(1)

    def kill():
        restarts = server.status()["replicas"][0]["restarts"]
        server.ranks()[0].kill()
        wait_until(lambda: server.health() == 503)
        wait_until(lambda: server.status()["replicas"][0]["restarts"] > restarts)
        server.admin.flush_cache()  # it waits for the restart too

    outlive(server, kill, streams=2)


def test_replicas_share_the_cores_anew_and_no_answer_changes(server):
    def threads():
        return [replica["ranks"][0]["threads"] for replica in server.status()["replicas"]]

    server.admin.scale(1)
    [alone], before = threads(), ask(server)[:2]
    with endless_stream(server) as stream:
        server.admin.scale(2)
        next(stream)
    assert threads() == [max(1, alone // 2)] * 2
    server.admin.scale(1)
    assert (threads(), ask(server)[:2]) == ([alone], before)
    with pytest.raises(OperationError, match="GiB"):
        server.admin.scale(4096)


def test_a_queue_adds_a_replica_which_takes_it_over_and_goes_when_all_is_calm(server):
    server.admin.scale(1)
    server.admin.scale("1:2")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        for _ in range(8):
            stack.enter_context(endless_stream(server))
        stack.enter_context(pool.submit(Reader, server, 0).result()).first(1)  # only another replica can answer it
        assert replicas(server) == ["r0", "r1"]
    server.wait_for_log(r"(?s)'autoscaler' asks for autoscale \{'replicas': 1.*Replica r1 is removed")
    assert replicas(server) == ["r0"]


def test_a_short_run_of_chaos_loses_nothing(server):
    server.admin.scale(2)
    summary = chaos.run(server, seed=1, seconds=0, least_events=2)
    assert summary["replies"] and summary["signals"] and summary["changes"]
