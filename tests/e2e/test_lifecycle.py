"""Signals, and what a server leaves behind."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
from pathlib import Path

import openai
import psutil
import pytest

from programs import installed
from serving import SHARDLINE, Server, alive, wait_until


def open_stream(server, max_tokens=30_000):
    stream = server.client.completions.create(
        model=server.model, prompt="Hi", n=2, max_tokens=max_tokens, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def ask(server):
    return server.client.completions.create(model=server.model, prompt="Hi", temperature=0).choices[0].text


def terminate_twice(server):
    """The first, though it goes to the whole group, lets an open stream end. The second does not wait for the other."""
    with open_stream(server, max_tokens=200) as stream:
        os.killpg(server.process.pid, signal.SIGTERM)
        wait_until(lambda: server.health() == 503)
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 2
    assert server.status()["replicas"][0]["running"]
    server.process.terminate()


def terminate_all(server):
    for process in server.family():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


@pytest.mark.parametrize(
    "stop",
    [
        pytest.param(lambda server: os.killpg(server.process.pid, signal.SIGINT), id="ctrl-c"),
        pytest.param(terminate_twice, id="sigterm"),
        pytest.param(terminate_all, id="sigterm-to-every-process"),
        pytest.param(lambda server: server.process.kill(), id="sigkill"),
    ],
)
def test_nothing_is_left_behind(long_model, stop):
    shared_memory = set(Path("/dev/shm").iterdir())
    with Server(long_model, "--tp", 2, fork_ranks=False) as server, open_stream(server):
        family = server.family()
        [ray_folder] = {process.environ().get("RAY_TMPDIR") for process in server.process.children()} - {None}
        stop(server)
        wait_until(lambda: not any(map(alive, family)), 5)
        wait_until(lambda: set(Path("/dev/shm").iterdir()) <= shared_memory)  # another test may have a file there
        assert "Traceback" not in server.log
        assert not Path(ray_folder).exists()
        if server.process.wait() != -signal.SIGKILL:
            assert (server.process.wait(), server.key_file.exists()) == (0, False)


def named(server, name):
    [found] = [process for process in filter(alive, server.family()) if process.name() == name]
    return found


def stop_and_kill(server, name):
    """A part of Ray that is stopped is resumed, and its death ends the server."""
    with open_stream(server) as stream:
        family, part = server.family(), named(server, name)
        part.suspend()
        server.wait_for_log(f"Ray's {name} .* is stopped")
        server.admin.flush_cache()
        assert part.status() != psutil.STATUS_STOPPED
        part.kill()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
    assert server.process.wait(30) == 1
    assert re.search(f"error: .*{name}.* has died", server.log) and "Traceback" not in server.log
    wait_until(lambda: not any(map(alive, family)), 5)


def test_a_server_resumes_its_raylet_and_ends_with_it(long_model):
    with Server(long_model) as server:
        stop_and_kill(server, "raylet")


def test_a_signal_while_ray_is_starting_leaves_nothing_behind(tiny_model):
    with Server(tiny_model, wait=False, fork_ranks=False) as server:
        wait_until(lambda: any(process.name() == "raylet" for process in filter(alive, server.family())))
        family = server.family()
        server.process.terminate()
        wait_until(lambda: not any(map(alive, family)), 5)
        assert "Traceback" not in server.log


def test_a_server_runs_no_code_from_its_folder_and_ends_with_its_gcs(long_model, tmp_path):
    folder = shutil.copytree(long_model, tmp_path / "model")
    (folder / "safetensors.py").write_text("raise SystemExit('imported from the model')")
    with Server(".", command=["env", "--chdir", folder, SHARDLINE]) as server:
        assert ask(server)
        stop_and_kill(server, "gcs_server")


def test_nothing_listens_or_connects_beyond_loopback(tiny_model, tmp_path):
    program, trace = installed("strace", package="strace"), tmp_path / "trace"
    strace = [program, "--follow-forks", "--seccomp-bpf", "--trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", trace]
    with Server(tiny_model, "--tp", 2, command=[*strace, SHARDLINE]) as server:
        assert ask(server)
        server.process.children()[0].terminate()
        server.process.wait(60)
    calls = re.findall(r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(calls) > 10
    addresses = {(ipaddress.ip_address(host.removeprefix("::ffff:")), port) for port, host in calls}
    assert [(address, port) for address, port in addresses if not address.is_loopback or port == "53"] == []
