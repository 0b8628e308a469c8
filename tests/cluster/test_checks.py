"""What a node's check finds. tests/e2e/test_nodes.py has it on a real cluster."""

import pickle
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from ray import cloudpickle

from shardline_cluster.checks.probe import access_fault, new_probe, this_release
from shardline_core.storage.location import Location
from shardline_core.storage.stamps import Stamps
from shardline_core.storage.stores import open_store
from shardline_workers.checkpoints.sources.hub import HubAccess, Repository
from shardline_workers.checkpoints.sources.pinned import INDEX, SINGLE_FILE, Dummy, Folder, HubModel

COMMIT = "a" * 40


def probe_for(release, source):
    return partial(new_probe(), release.version, release.code, pickle.dumps(source))


def on_a_bare_python(probe, folder):
    """It has what Ray needs to unpickle a task, and what is in the folder."""
    (folder / "ray").mkdir()
    (folder / "ray/cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    command = [sys.executable, "-S", "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"]
    env = {"PYTHONPATH": str(folder)}
    return subprocess.run(command, input=cloudpickle.dumps(probe), cwd=folder, env=env, capture_output=True).stdout


@pytest.mark.parametrize(
    ("installed", "cause"),
    [
        (None, b"is not installed for"),
        ("0.0.9", b"has Shardline 0.0.9"),
        (this_release().version, b"cannot be imported"),
    ],
)
def test_a_node_without_the_servers_shardline_says_so(tmp_path, installed, cause):
    if installed:
        (info := tmp_path / f"shardline-{installed}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: shardline\nVersion: {installed}\n")
    assert cause in on_a_bare_python(probe_for(this_release(), Dummy()), tmp_path)


def test_another_build_of_the_same_version_is_a_fault():
    assert probe_for(this_release(), Dummy())() is None
    assert "another build" in probe_for(this_release()._replace(code="0" * 8), Dummy())()


def test_a_folder_must_have_the_files_that_were_pinned(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(b"weights")
    with open_store(location := Location.parse(str(tmp_path))) as store:
        probe = probe_for(this_release(), Folder(location, Stamps.take(store, [file.name])))
    assert probe() is None
    file.write_bytes(b"other weights")
    assert f"cannot read the model: {file} has changed" in probe()
    file.unlink()
    assert f"cannot read the model: {file}" in probe()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 401)
        for name, value in {"ETag": "1", "X-Repo-Commit": COMMIT, "Content-Length": "0"}.items():
            self.send_header(name, value)
        self.end_headers()


def test_a_hub_model_must_be_cached_whole_or_be_on_offer(tmp_path, monkeypatch):
    def fault(token="right", offline=False):
        access = HubAccess(f"http://127.0.0.1:{hub.server_port}", token, offline)
        return access_fault(HubModel(Repository("some/model", COMMIT, access, None if offline else (SINGLE_FILE,))))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        assert fault() is None
        assert "does not give it" in fault("hunter2") and "hunter2" not in fault("hunter2")
        hub.shutdown()
    (snapshot := tmp_path / "models--some--model/snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / INDEX).write_text('{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}')
    (snapshot / "1.safetensors").touch()
    assert "lacks 2.safetensors of some/model, and HF_HUB_OFFLINE" in fault(offline=True)
    (snapshot / "2.safetensors").touch()
    assert fault(offline=True) is None
