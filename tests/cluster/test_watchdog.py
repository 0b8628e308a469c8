"""Telling a stalled rank from a busy or a starved one."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from serving import wait_until
from shardline_cluster.replica.watchdog import IDLE_SECONDS, SILENT_SECONDS, Watchdog
from shardline_workers.rank.process_state import process_state
from shardline_workers.rank.rpc import Heartbeat


def first_stall(heartbeats, seconds, on_gpus=False, ranks=2):
    """`pulses` gives those of one second. Returns the watchdog, and the second and the stall if there was one."""
    watchdog = Watchdog(step_seconds=100, on_gpus=on_gpus)
    for second in range(1, seconds + 1):
        if stall := watchdog.tick({pulse.rank: pulse for pulse in heartbeats(second)}, ranks, required=2):
            return watchdog, second, stall
    return watchdog, None, None


def test_an_idle_replica_is_left_alone():
    watchdog, _, stall = first_stall(lambda _: [Heartbeat(0), Heartbeat(1)], 1000)
    assert (stall, watchdog.silent) == (None, [])


@pytest.mark.parametrize("behind", [0, 1])
def test_a_step_in_which_nothing_moves_is_blamed_on_the_rank_that_the_others_await(behind):
    _, second, stall = first_stall(lambda now: [Heartbeat(rank, now, 7 - (rank == behind)) for rank in (0, 1)], 99)
    assert (second, stall.rank, "no progress" in stall.cause) == (IDLE_SECONDS + 2, behind, True)


@pytest.mark.parametrize("hung", [0, 1])
def test_a_pipeline_in_which_nothing_moves_is_blamed_on_the_stage_that_is_not_waiting(hung):
    def pulses(now):
        return [Heartbeat(0, now, 5, stage=1, awaits_stage=hung == 1), Heartbeat(1, now * hung, 9 - 7 * (hung == 0))]

    assert first_stall(pulses, 99)[2].rank == hung


@pytest.mark.parametrize(
    ("heartbeats", "on_gpus"),
    [
        pytest.param(
            lambda now: [Heartbeat(0, now, 7), Heartbeat(1, now, 6, working=True)], False, id="long-or-starved"
        ),
        pytest.param(lambda now: [Heartbeat(0, now, now // 5), Heartbeat(1, now, now // 5)], False, id="slow-network"),
        pytest.param(
            lambda now: [Heartbeat(0, now, 7), *[Heartbeat(1, now, 6, True)] * (now % 30 == 0)], False, id="late"
        ),
        pytest.param(lambda now: [Heartbeat(0, now), Heartbeat(1, now)], True, id="gpu"),
    ],
)
def test_a_step_that_may_be_working_ends_only_at_the_step_timeout(heartbeats, on_gpus):
    _, second, stall = first_stall(heartbeats, 200, on_gpus)
    assert (second, "--step-timeout" in stall.cause) == (101, True)


def test_only_rank_0_is_examined_when_it_relays_nothing():
    assert first_stall(lambda _: [], SILENT_SECONDS - 1)[0].silent == []
    assert first_stall(lambda _: [], SILENT_SECONDS)[0].silent == [0]
    assert first_stall(lambda _: [Heartbeat(0), Heartbeat(1)], SILENT_SECONDS, ranks=3)[0].silent == [2]


@pytest.mark.parametrize(
    ("state", "seconds"), [("stopped", SILENT_SECONDS), (None, SILENT_SECONDS), ("asleep", 10), ("working", 100)]
)
def test_a_silent_rank_gets_as_long_as_its_state_deserves(state, seconds):
    def verdict(after):
        watchdog = first_stall(lambda _: [Heartbeat(0)], after)[0]
        return [watchdog.judge(rank, state) for rank in watchdog.silent]

    assert not any(verdict(seconds - 1))
    assert [stall.rank for stall in verdict(seconds)] == [1]


def test_the_kernel_tells_a_starved_process_from_a_stopped_one_and_one_that_sleeps():
    command = [sys.executable, "-c", "print(flush=True); input()\nwhile True: pass"]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            wait_until(lambda: process_state(process.pid) == "asleep")
            os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))
            process.stdin.write(b"\n")
            process.stdin.flush()
            assert process_state(process.pid) == "working"
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: process_state(process.pid) == "stopped")
        finally:
            process.kill()
    assert process_state(process.pid) == "gone"
