"""`Client.update_weights` against a server. tests/e2e/test_nodes.py has ranks on other nodes."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import requests
import torch

from serving import Server, alive, command_of, wait_until
from shardline import Client, ClientError, OperationError
from shardline_core.storage.memory_file import MemoryFile
from tiny import write_servable_model
from traffic import Traffic, ask, fresh_answers
from updates import Trainer

UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("model"), hidden_size=24, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def trainer(model):
    return Trainer(model)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--kv-cache-tokens", 2048, "--quantize", "int8") as server:
        yield server


@pytest.fixture
def expected(trainer, tmp_path):
    """Gives what a fresh replica answers on the trainer's present weights."""

    def answers(**flags):
        [found] = fresh_answers(trainer.save(tmp_path / "fresh"), **{"quantize": "int8"} | flags).values()
        return found

    return answers


def post(server, query="", **options):
    headers = {"Authorization": f"Bearer {server.admin_key}"}
    return requests.post(f"{server.url}/admin/weights?wait=true{query}", headers=headers, **options)


def in_place(operation):
    return all(row["in_place"] for row in operation.results)


def updates_in_memory(server):
    found = set()
    for process in server.family():
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    found.add(str(link.readlink()))
    return {name for name in found if name.startswith("/memfd:shardline-") and len(name) > 48}


def test_each_transport_gives_a_fresh_replicas_bits_and_every_reply_has_one_version(server, trainer, expected):
    by_version = {server.status()["version"]: expected()}
    with Traffic(server) as traffic:
        for transport in "auto", "stream", "nccl", "nccl":  # on a CPU that is gloo
            done = server.admin.update_weights(trainer.step(), transport=transport)
            by_version[done.version] = expected()
            assert (done.kind, ask(server)[:2]) == ("weights", (done.version, by_version[done.version][0]))
    assert len(by_version) == 5
    for version, answers in traffic.answers.items():
        assert all(logprobs == by_version[version][index] for index, logprobs in answers)


def test_a_server_that_cannot_see_the_clients_memory_gets_a_stream(server, trainer, expected, monkeypatch):
    monkeypatch.setattr(MemoryFile, "handle", f"{os.getpid()}/999999/{'0' * 32}")  # as from another container
    version = server.admin.update_weights(trainer.step()).version
    assert ask(server) == (version, expected()[0], 0)


def test_one_safetensors_file_is_a_body_too(server, trainer, expected, tmp_path):
    trainer.step()
    reply = post(
        server, "&drain_seconds=5&force=true", data=(trainer.save(tmp_path) / "model.safetensors").read_bytes()
    )
    assert (reply.status_code, reply.json()["parameters"]) == (200, {"drain_seconds": 5, "force": True})
    assert ask(server)[1] == expected()[0]


def test_a_bad_update_is_refused_and_changes_nothing(server, trainer, model):
    def failing():
        yield from list(tensors.items())[:-1]
        raise KeyError("in the trainer")

    before, tensors = ask(server)[:2], dict(trainer.step())
    with pytest.raises(OperationError, match=f"{UP} has a value that is not finite"):
        server.admin.update_weights(tensors | {UP: torch.full_like(tensors[UP], torch.nan)})
    with pytest.raises(ClientError, match=f"{UP}' must be one of floats"):
        server.admin.update_weights(tensors | {UP: None})
    for transport in "auto", "stream", "nccl":
        with pytest.raises(KeyError, match="in the trainer"):
            server.admin.update_weights(failing(), transport=transport)
        with pytest.raises(ClientError, match="admin key"):
            Client(server.url, admin_key="wrong").update_weights(tensors, transport=transport)
    with pytest.raises(ClientError, match="'other' does not exist"):
        server.admin.update_weights(tensors, model="other")
    whole = (model / "model.safetensors").read_bytes()
    with MemoryFile.create() as unsealed, (model / "model.safetensors").open() as on_disk:
        unsealed.write(whole)
        pid, _, secret = unsealed.handle.split("/")
        for handle in unsealed.handle, f"{pid}/{on_disk.fileno()}/{secret}", on_disk.name[-60:]:
            assert post(server, f"&memory={handle}").json()["error"]["code"] == "memory_unreachable"
    for body, message in (b"", "is empty"), (whole[:-1], "at byte 0 is cut"), (whole + b"{}", "is cut or damaged"):
        reply = post(server, data=body)
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (400, True)
    assert post(server, "&force=perhaps", data=b"x").json()["error"]["param"] == "force"
    assert ask(server)[:2] == before


def test_the_controller_imports_no_torch_for_a_change_with_no_adapters():
    """That would add seconds to the first. The test servers' controllers are forked with torch, so they cannot tell."""
    code = "import sys; from shardline_cluster.model.adapters import AdapterFitter as F; F(0, 0, 0).carry({}, True)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_only_the_served_update_and_the_one_before_stay_in_memory(server, trainer, expected):
    for _ in range(3):
        server.admin.update_weights(trainer.step())
    before = ask(server)[:2]
    assert in_place(server.admin.update_weights(trainer.step()))
    wait_until(lambda: len(updates_in_memory(server)) == 2)
    assert in_place(server.admin.rollback())
    assert ask(server)[:2] == before


def test_an_update_outlives_every_process_and_takes_every_other_change(server, trainer, expected, tmp_path):
    def restarts_after(killed):
        ranks = server.ranks()
        killed.kill()
        wait_until(lambda: not any(map(alive, ranks)))
        assert ask(server)[:2] == (version, answers[0])

    def holders():
        return [each for each in filter(alive, server.family()) if "ray::HolderActor" in command_of(each.pid)]

    version, answers = server.admin.update_weights(trainer.step()).version, expected()
    [holder] = holders()
    holder.kill()
    wait_until(lambda: not alive(holder))
    restarts_after(server.ranks()[0])
    server.admin.flush_cache()  # an operation ends only once its sources are held
    (controller := server.controller()).kill()
    wait_until(lambda: not alive(controller))
    server.admin.flush_cache()
    restarts_after(server.ranks()[0])

    server.admin.scale(2)
    assert server.admin.rpc("checksum").summary["checksum"]  # it fails if the replicas differ
    assert in_place(server.admin.update_weights(trainer.step()))
    checksum, tensors = server.admin.rpc("checksum").summary["checksum"], dict(trainer.step())
    with pytest.raises(OperationError, match="logits in a test step were not finite"):  # found only once it is written
        server.admin.update_weights(tensors | {NORM: torch.full_like(tensors[NORM], 3e38)})
    assert server.admin.rpc("checksum").summary["checksum"] == checksum
    assert not any(each["restarts"] for each in server.status()["replicas"][1:])
    server.admin.update_weights(tensors)
    server.admin.scale(1)
    server.admin.reshard(pp=2)
    tensors = dict(trainer.step())
    with pytest.raises(OperationError, match="logits in a test step were not finite"):
        server.admin.update_weights(tensors | {NORM: torch.full_like(tensors[NORM], 3e38)})
    assert in_place(server.admin.update_weights(tensors)) and ask(server)[1] == expected()[0]
    server.admin.quantize("int4-32")
    server.admin.reshard(2, pp=1)
    assert ask(server)[1] == expected(quantize="int4-32", tp=2)[0]

    server.admin.save(tmp_path / "saved")
    served = ask(server)[1]
    server.admin.load(tmp_path / "saved")
    assert ask(server)[1] == served
    server.admin.update_weights(trainer.step())  # over a source that came quantized
    assert ask(server)[1] == expected(quantize="int4-32", tp=2)[0]
    assert server.status()["source_faults"] == [] and "Traceback" not in server.log
