"""Hub models on a Ray cluster that knows nothing of the server's environment. The hub is a local stand-in."""

import contextlib
import hashlib
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import psutil
import pytest

from adapters import write_adapter
from saving import Shards
from serving import Server, alive, has_torch, niceness, shardline, wait_until
from shardline import Client
from shardline_cluster.connection import QUIET_WHEN_IDLE, private_environment, temporary_folder
from tiny import write_servable_model

MODEL, COMMIT, TOKEN = "team/gated", "c0ffee" * 6 + "abcd", "hf_a_token_for_the_stand_in"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        self.server.requests[self.command, self.path] += 1
        folder, path = self.server.folder, self.path.split("?")[0]
        if MODEL not in path:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if path.startswith("/api/") and not self.server.lists:
            return self.reply(404, {})
        if path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in folder.iterdir()]
            return self.reply(200, {}, json.dumps({"id": MODEL, "sha": COMMIT, "siblings": siblings}).encode())
        *_, revision, name = path.split("/")
        if revision not in ("main", COMMIT):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if not (folder / name).exists():
            return self.reply(404, {})
        body = (folder / name).read_bytes()
        return self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = (
            write_servable_model(tmp_path_factory.mktemp("hub"), shard_size="5MB"),
            Counter(),
        )
        (server.folder / "consolidated.safetensors").write_text("not one of the model's shards")
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            **cache_in(tmp_path_factory.mktemp("home")),
        }
        server.lists = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def cache_in(folder):
    return {"HF_HOME": str(folder), "HF_HUB_CACHE": str(Path(folder) / "hub"), "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}


@pytest.fixture(scope="module")
def cluster():
    """Yields the address, what a server needs in order to join, and the head's process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    joining = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    start = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", f"--port={port}", "--num-cpus=2"]
    start += ["--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
    start += ["--include-log-monitor=false"]
    with temporary_folder() as folder, (log := Path(folder) / "log").open("w") as output:
        environment = os.environ | private_environment(Path(folder)) | QUIET_WHEN_IDLE | cache_in(folder) | joining
        head = psutil.Popen(start, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=output, stderr=subprocess.STDOUT)
        try:
            wait_until(lambda: "runtime started" in log.read_text() or head.poll() is not None)
            assert head.poll() is None, log.read_text()
            yield f"127.0.0.1:{port}", joining, head
        finally:
            for process in [head, *head.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        ([MODEL], {}, ["gated", "Request access", "HF_TOKEN"]),
        (["team/other"], {}, ["team/other", "no such model"]),
        ([MODEL, "--revision", "v9"], {"HF_TOKEN": TOKEN}, ["no revision 'v9'"]),
        (["team/other"], {"HF_HUB_OFFLINE": "1"}, ["HF_HUB_OFFLINE"]),
    ],
    ids=["gated", "missing", "revision", "offline"],
)
def test_a_model_that_cannot_be_had_gets_one_line(hub, tmp_path, arguments, env, words):
    result = shardline("serve", *arguments, "--port", 0, env=hub.env | cache_in(tmp_path) | env)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert all(word in line for word in words), line


def test_a_mirror_that_lists_no_files_is_asked_for_each(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "lists", False)
    result = shardline(
        "serve", MODEL, "--port", 0, "--ray-address", "x", env=hub.env | cache_in(tmp_path) | {"HF_TOKEN": TOKEN}
    )
    assert "--ray-address x must be" in result.stderr  # so the config and the tokenizer have loaded


def test_a_save_on_the_hub_is_read_with_the_token(hub, tmp_path, monkeypatch):
    save = Shards(hub.folder, quantize="int8", tp=2).save(tmp_path / "save")
    monkeypatch.setattr(hub, "folder", save)
    monkeypatch.setattr(hub, "requests", Counter())
    result = shardline("convert", MODEL, tmp_path / "copy", env=hub.env | cache_in(tmp_path) | {"HF_TOKEN": TOKEN})
    assert result.returncode == 0, result.stderr
    assert Shards(tmp_path / "copy").checksum == Shards(save).checksum


LEDGERS = """
import sys
from shardline_cluster.connection import connect
with connect(sys.argv[1]):
    from shardline_cluster.ray_compat import kv_list
    print(len({key.partition(b"/")[0] for key in kv_list("", namespace="shardline")}), flush=True)
"""


def test_ranks_download_once_with_the_servers_token_and_then_serve_offline(hub, cluster):
    address, joining, head = cluster

    def serve(*flags, **env):
        with Server(MODEL, "--ray-address", address, "--tp", 2, *flags, env=hub.env | joining | env) as server:
            reply = server.client.completions.create(model=MODEL, prompt="Hi", temperature=0)
            ranks = [psutil.Process(rank["pid"]) for each in server.status()["replicas"] for rank in each["ranks"]]
            assert set(ranks) <= set(head.children(recursive=True))
            assert TOKEN not in server.log
            if os.geteuid() == 0:  # this cluster starts its workers at Ray's own niceness
                assert [niceness(rank) for rank in ranks] == [{head.nice()}] * len(ranks)
            assert ("run at low priority" in server.log) == (niceness(ranks[0]) != {head.nice()})
            if "HF_TOKEN" in env:  # the controller runs on the cluster, and reads the hub as the command would
                assert server.admin.load(MODEL).version == reply.system_fingerprint
            log = server.log
        wait_until(lambda: not any(map(alive, ranks)), 5)
        return reply.choices[0].text, reply.system_fingerprint, log

    *online, log = serve("--replicas", 2, HF_TOKEN=TOKEN)
    downloads = {path: n for (verb, path), n in hub.requests.items() if verb == "GET" and path.endswith(".safetensors")}
    assert downloads == {f"/{MODEL}/resolve/{COMMIT}/{file.name}": 1 for file in hub.folder.glob("model-*.safetensors")}
    assert len(downloads) > 1
    assert "is downloading" in log

    def ledgers():
        command = [sys.executable, "-c", LEDGERS, address]
        return int(subprocess.run(command, env=os.environ | joining, capture_output=True, check=True).stdout)

    with Server(MODEL, "--ray-address", address, env=hub.env | joining | {"HF_HUB_OFFLINE": "1"}) as killed:
        [rank] = killed.ranks()
        killed.process.kill()
        wait_until(lambda: not alive(rank))
    assert ledgers() == 1  # the first server removed its own, and the next removes this one

    hub.requests.clear()
    *offline, _ = serve(HF_HUB_OFFLINE="1")
    assert ledgers() == 0
    assert offline == online
    assert not hub.requests


def test_a_detached_router_never_imports_torch_and_its_models_outlast_a_rename(hub, cluster, tmp_path):
    """This cluster's workers are not forked from a Python that has imported it. The first model takes all its CPUs."""

    def serve(second, *flags, **own):
        models = [{"name": "a", "source": MODEL}, {"name": second, "source": MODEL, "replicas": "0:1", **own}]
        (config := tmp_path / "models.yaml").write_text(json.dumps({"models": models, "kv-cache-tokens": 1024}))
        started = shardline("serve", "--config", config, "--port", 0, *joined, "--detach", *flags, env=env)
        assert started.returncode == 0, started.stderr

    address, joining, _ = cluster
    joined, env = ["--ray-address", address], hub.env | joining | {"HF_TOKEN": TOKEN, "SHARDLINE_ADMIN_KEY": "admin"}
    try:
        serve("b")
        [service] = json.loads(shardline("service", "status", "--json", *joined, env=env).stdout)
        assert (service["model"], service["models"]) == ("a", {"a": "serving", "b": "idle"})
        admin = Client(service["url"], admin_key="admin")
        client = openai.OpenAI(base_url=f"{service['url']}/v1", api_key="none", timeout=120, max_retries=0)
        admin.load(MODEL)
        admin.add_adapter("tuned", write_adapter(tmp_path / "adapter", hub.folder))
        admin.add_model("added", MODEL, replicas="0:1")
        asked = {"messages": [{"role": "user", "content": "Hi"}], "extra_body": {"guided_regex": "yes"}}
        assert client.chat.completions.create(model="tuned", **asked).choices[0].message.content == "yes"
        assert not has_torch(psutil.Process(service["router_pid"]))

        ranks = admin.status()["replicas"][0]["ranks"]
        serve("c", "--replace", max_queue=7)
        status = admin.status()
        queues = {each["name"]: each["max_queue"] for each in status["models"]}
        assert (queues, status["replicas"][0]["ranks"]) == ({"a": 1024, "c": 7, "added": 1024}, ranks)
        assert client.completions.create(model="c", prompt="Hi", max_tokens=1).model == "c"
    finally:
        shardline("service", "stop", *joined, env=env)
