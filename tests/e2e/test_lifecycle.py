"""Ranks that die, signals, and what a server leaves behind."""

import ipaddress
import os
import re
import shutil
import signal
import time
from pathlib import Path

import openai
import pytest

from serving import SHARDLINE, Server, alive, wait_until


def open_stream(server):
    stream = server.client.completions.create(
        model=server.model, prompt="Hi", n=32, max_tokens=1000, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def ask(server):
    return server.client.completions.create(model=server.model, prompt="Hi", temperature=0).choices[0].text


def test_a_dead_rank_ends_its_requests_and_the_replica_returns(tiny_model):
    with Server(tiny_model, "--tp", 2) as server:
        before = ask(server)
        for victim in (1, 0):
            ranks = server.ranks()
            stream = open_stream(server)
            ranks[victim].kill()
            killed = time.monotonic()
            with pytest.raises(openai.APIError, match="r0"):
                list(stream)
            assert time.monotonic() - killed < 10
            server.wait_for_log(f"Replica r0 failed and will restart: rank {victim} died")
            wait_until(lambda ranks=ranks: not any(map(alive, ranks)) and server.health() == 200)
            assert ask(server) == before


@pytest.mark.parametrize(
    ("stop", "seconds"),
    [
        pytest.param(lambda pid: os.killpg(pid, signal.SIGINT), 5, id="ctrl-c"),
        pytest.param(lambda pid: os.kill(pid, signal.SIGTERM), 5, id="sigterm"),
        pytest.param(lambda pid: os.killpg(pid, signal.SIGTERM), 5, id="sigterm-to-the-group"),
        pytest.param(lambda pid: os.kill(pid, signal.SIGKILL), 90, id="sigkill"),
    ],
)
def test_nothing_is_left_behind(tiny_model, stop, seconds):
    shared_memory = set(Path("/dev/shm").iterdir())
    with Server(tiny_model, "--tp", 2) as server, open_stream(server):
        family = server.family()
        [ray_folder] = {process.environ().get("RAY_TMPDIR") for process in server.process.children()} - {None}
        stop(server.process.pid)
        wait_until(lambda: not any(map(alive, family)), seconds)
        assert set(Path("/dev/shm").iterdir()) <= shared_memory
        assert "Traceback" not in server.log
        if server.process.wait() == -signal.SIGKILL:
            shutil.rmtree(ray_folder)
        else:
            assert server.process.wait() == 0
            assert not server.key_file.exists()
            assert not Path(ray_folder).exists()


def test_a_signal_while_ray_is_starting_leaves_nothing_behind(tiny_model):
    with Server(tiny_model, wait=False) as server:
        wait_until(lambda: any(process.name() == "raylet" for process in filter(alive, server.family())))
        family = server.family()
        server.process.terminate()
        wait_until(lambda: not any(map(alive, family)), 5)
        assert "Traceback" not in server.log


def test_code_in_the_current_folder_is_not_run(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "safetensors.py").write_text("raise SystemExit('imported from the model')")
    with Server(".", command=["env", "--chdir", folder, SHARDLINE]) as server:
        assert ask(server)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_listens_or_connects_beyond_loopback(tiny_model, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", trace]
    with Server(tiny_model, "--tp", 2, command=[*strace, SHARDLINE]) as server:
        assert ask(server)
        server.process.children()[0].terminate()
        server.process.wait(60)
    calls = re.findall(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(calls) > 10
    addresses = {(ipaddress.ip_address(host.removeprefix("::ffff:")), port) for port, host in calls}
    assert [(address, port) for address, port in addresses if not address.is_loopback or port == "53"] == []
