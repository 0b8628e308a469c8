"""A stopped process is resumed or killed, and a head that still answers Ray is never given up."""

import asyncio
import contextlib
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest

from shardline_cluster import liveness
from shardline_core.errors import SetupError


def test_a_process_that_stays_stopped_is_killed(monkeypatch, caplog):
    monkeypatch.setattr(liveness, "TICK_SECONDS", 0.001)
    with psutil.Popen(["sleep", "60"]) as process:
        process.suspend()
        monkeypatch.setattr(psutil.Process, "resume", lambda _: None)  # as under a debugger
        asyncio.run(liveness.keep_running(psutil.Process(process.pid), "The sleeper"))
        assert process.wait() == -signal.SIGKILL
    assert [message.rpartition(". ")[2] for message in caplog.messages] == ["Resuming it", "Killing it"]


def test_a_head_is_given_up_only_once_it_has_stopped_answering_ray(monkeypatch):
    async def second(_):
        looks.append(None)
        await sleep(0)

    class Answered(asyncio.Event):
        def is_set(self):
            return len(looks) < 20

    with contextlib.closing(socket.socket()) as closed:
        closed.bind(("127.0.0.1", 0))
        context = SimpleNamespace(gcs_address=f"127.0.0.1:{closed.getsockname()[1]}")
        looks, sleep = [], asyncio.sleep
        monkeypatch.setattr(liveness.ray, "get_runtime_context", lambda: context)
        monkeypatch.setattr(asyncio, "sleep", second)
        with pytest.raises(SetupError, match=r"head at .* is gone"):
            asyncio.run(liveness._watch_head(Answered(), detached=False))
    assert 20 < len(looks) < 25
