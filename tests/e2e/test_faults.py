"""Changes that go wrong. After each, the old weights give the old answers."""

import json
import math
import os
import shutil
import threading
from resource import RLIMIT_FSIZE

import openai
import pytest
from safetensors.torch import load_file, save_file

from serving import Server, alive, wait_until
from shardline import OperationError
from shardline.commands.convert import keygen
from shardline_workers.checkpoints.formats.manifest import MANIFEST
from stores import IMPATIENT, http_server
from traffic import Reader, Traffic, ask, endless_stream, fresh_answers, short_of_memory

PATIENT = IMPATIENT | {"SHARDLINE_STORAGE_TIMEOUT": "120"}  # a stall lasts until the test ends it


@pytest.fixture(scope="module")
def model(long_model):
    return long_model


@pytest.fixture(scope="module")
def running(model):
    with Server(model, "--replicas", 2, "--kv-cache-tokens", 1 << 17, env=PATIENT) as server:
        yield server


@pytest.fixture(scope="module")
def good_save(running, tmp_path_factory):
    running.admin.save(folder := tmp_path_factory.mktemp("saves") / "good")
    return folder


@pytest.fixture
def save(good_save, tmp_path):
    return shutil.copytree(good_save, tmp_path / "save")


@pytest.fixture
def server(running):
    """Checks that both replicas end the test as they began it, and hold nothing more."""

    def weight_bytes():
        return [[rank["weight_bytes"] for rank in each["ranks"]] for each in running.status()["replicas"]]

    def observe():
        running.wait_until_ready()
        wait_until(lambda: not running.status()["retired"])
        versions = [each["version"] for each in running.status()["replicas"]]
        return versions, running.admin.rpc("checksum").summary, [ask(running, index)[:2] for index in range(4)]

    before, held = observe(), weight_bytes()
    yield running
    assert observe() == before
    wait_until(lambda: weight_bytes() == held)  # ranks free retired weights just after the status has dropped them
    assert "Traceback" not in running.log


def largest_file(folder):
    return max(folder.glob("*.safetensors"), key=lambda file: file.stat().st_size)


def flip_a_bit(folder):
    data = bytearray((file := largest_file(folder)).read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def from_the_future(folder):
    manifest = json.loads((folder / MANIFEST).read_text())
    (folder / MANIFEST).write_text(json.dumps(manifest | {"format_version": 7}))


def stall_reads(files):
    """Of the weights themselves. The one-byte reads that pin a source still pass."""

    class Stalling(files.RequestHandlerClass):
        def do_GET(self):
            if self.path.endswith(".safetensors") and self.headers["Range"] != "bytes=0-0":
                stalled.set()
                released.wait()
            super().do_GET()

    stalled, released, files.RequestHandlerClass = threading.Event(), threading.Event(), Stalling
    return stalled, released


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        pytest.param(lambda save: largest_file(save).unlink(), r"safetensors.*missing", id="missing"),
        pytest.param(lambda save: os.truncate(largest_file(save), 100_000), r"safetensors.* bytes", id="truncated"),
        pytest.param(flip_a_bit, r"safetensors.*corrupt", id="corrupt"),
        pytest.param(from_the_future, r"version 7.* 1", id="newer"),
        pytest.param(shutil.rmtree, r"does not exist", id="gone"),
    ],
)
def test_a_damaged_save_is_named_and_no_request_fails(server, save, harm, cause):
    harm(save)
    with Traffic(server), pytest.raises(OperationError, match=cause):
        server.admin.load(save)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        pytest.param(lambda tensor: tensor[:-1], r"rank 0: .*model\.norm\.weight.*shape", id="misshapen"),
        pytest.param(lambda tensor: tensor * math.nan, r"Replica r0: rank 0: .*not finite", id="fails-its-test-step"),
    ],
)
def test_weights_that_cannot_serve_are_named_and_no_request_fails(server, model, tmp_path, harm, cause):
    file = shutil.copytree(model, tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.norm.weight": harm(tensors["model.norm.weight"])}, file)
    with Traffic(server) as traffic, pytest.raises(OperationError, match=cause):
        server.admin.load(file.parent)
    assert traffic.answers.keys() <= {server.status()["version"]}


def test_a_wrong_key_and_a_missing_one_are_named(server, tmp_path):
    for name in ("right", "wrong"):
        keygen.main([str(tmp_path / name)], standalone_mode=False)
    server.admin.save(tmp_path / "save", key_file=tmp_path / "right")
    for key_file in (tmp_path / "wrong", None):
        with pytest.raises(OperationError, match="key"):
            server.admin.load(tmp_path / "save", key_file=key_file)


def test_a_full_disk_fails_the_save_and_spares_the_earlier_one(server, save):
    [rank], files = server.ranks(), {file: file.read_bytes() for file in save.iterdir()}
    limits = rank.rlimit(RLIMIT_FSIZE)
    rank.rlimit(RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OperationError, match=r"r0: rank 0: .*too large"):
            server.admin.save(save, overwrite=True)
    finally:
        rank.rlimit(RLIMIT_FSIZE, limits)
    assert {file: file.read_bytes() for file in save.iterdir()} == files


def test_a_model_that_does_not_fit_is_refused_before_it_is_read(server, model):
    with pytest.raises(OperationError, match="GiB"):
        server.admin.load(
            model, load_format="dummy", hf_overrides={"num_hidden_layers": 1000, "intermediate_size": 50_000_000}
        )


def test_an_outage_in_the_middle_of_a_load_fails_it(server, save):
    with http_server(save) as files, Traffic(server):
        stalled, released = stall_reads(files)
        loading = server.admin.load(files.url, wait=False)
        wait_until(stalled.is_set)
        files.outage = True
        released.set()
        with pytest.raises(OperationError, match=r"rank 0: .*503"):
            server.admin.wait(loading.id)


def test_a_remote_source_that_has_changed_is_not_quantized(server, model, tmp_path):
    with http_server(copy := shutil.copytree(model, tmp_path / "copy")) as web:
        server.admin.load(web.url)
        flip_a_bit(copy)
        with pytest.raises(OperationError, match="changed"):
            server.admin.quantize("int8")
        server.admin.rollback()


def test_a_rank_that_dies_in_prepare_fails_the_change(server, save):
    with http_server(save) as files:
        stalled, released = stall_reads(files)
        loading = server.admin.load(files.url, wait=False)
        wait_until(stalled.is_set)
        server.ranks(1)[0].kill()
        with pytest.raises(OperationError, match="Replica r1: rank 0 died"):
            server.admin.wait(loading.id)
        released.set()


def test_a_change_that_comes_before_a_death_has_been_judged_names_it_or_goes_on_without(server):
    [rank] = server.ranks(1)
    rank.kill()
    wait_until(lambda: not alive(rank))
    try:
        server.admin.quantize("int8")
    except OperationError as error:
        assert str(error) == "Replica r1: rank 0 died"
    else:
        server.admin.rollback()


def test_a_new_rank_that_dies_in_a_reshard_takes_no_replica_with_it(server, save):
    leaders = [server.ranks(replica) for replica in (0, 1)]
    with http_server(save) as files, endless_stream(server, "r0") as stream:
        server.admin.load(files.url)
        _, released = stall_reads(files)
        resharding = server.admin.reshard(2, wait=False)
        wait_until(lambda: len(server.ranks(1)) == 2)
        server.ranks(1)[1].kill()
        with pytest.raises(OperationError, match="Replica r1: rank 1: it died"):
            server.admin.wait(resharding.id)
        released.set()
        next(stream)
        server.admin.rollback()
    assert [server.ranks(replica) for replica in (0, 1)] == leaders


@pytest.mark.parametrize("victim", [0, 1], ids=["committed", "uncommitted"])
def test_a_rank_that_dies_between_two_commits_rolls_both_back_and_no_stream_is_lost(server, victim):
    old = server.status()["version"]
    with short_of_memory(server), endless_stream(server, "r1"):
        quantizing = server.admin.quantize("int8", wait=False)
        wait_until(lambda: [each["state"] for each in server.status()["replicas"]] == ["ready", "draining"])
        assert ask(server)[0] == server.status()["replicas"][0]["version"] != old == server.status()["version"]
        with Reader(server, 0) as on_new_weights:
            on_new_weights.first(4)
            before = server.status()["failovers"]
            server.ranks(victim)[0].kill()
            wait_until(lambda: server.status()["failovers"] > before)
            answer = on_new_weights.first(len(on_new_weights) + 200)
        with pytest.raises(OperationError, match=f"Replica r{victim}: rank 0 died"):
            server.admin.wait(quantizing.id)
        wait_until(lambda: sum(each["running"] for each in server.status()["replicas"]) == 1)
    server.admin.quantize("int8")
    with Reader(server, 0) as undisturbed:
        assert undisturbed.first(len(answer[0])) == answer
    server.admin.rollback()


def test_a_controller_that_dies_between_two_commits_returns_with_its_state_its_queue_and_every_stream(server):
    previous, swapped, draining = server.admin.quantize("int4-32").version, server.ranks(0), server.ranks(1)
    old = server.admin.rollback().version
    with short_of_memory(server), endless_stream(server, "r1") as on_old_weights:
        quantizing, queued = server.admin.quantize("int8", wait=False), server.admin.flush_cache(wait=False)
        wait_until(lambda: [each["state"] for each in server.status()["replicas"]] == ["ready", "draining"])
        with Reader(server, 0) as on_new_weights:
            on_new_weights.first(4)
            server.controller().kill()
            with pytest.raises(OperationError, match="The supervisor died"):
                server.admin.wait(quantizing.id)
            wait_until(lambda: not any(map(alive, swapped)))
            assert server.ranks(1) == draining
            on_old_weights.close()
            answer = on_new_weights.first(len(on_new_weights) + 200)
    assert server.admin.wait(queued.id).version == old
    assert [each.kind for each in server.admin.operations()[-4:]] == ["quantize", "rollback", "quantize", "flush-cache"]
    server.wait_for_log("The supervisor was lost: it died")
    assert server.admin.rollback().version == previous
    server.admin.quantize("int8")
    with Reader(server, 0) as undisturbed:
        assert undisturbed.first(len(answer[0])) == answer
    server.admin.quantize("none")


def test_past_its_deadline_a_drain_rolls_back_unless_it_is_forced(server):
    with short_of_memory(server), endless_stream(server, "r1") as stream:
        with pytest.raises(OperationError, match="r1 still had requests running after drain_seconds, 2 s"):
            server.admin.quantize("int8", drain_seconds=2)
        assert server.status()["replicas"][1]["running"] == 1
        server.admin.quantize("int8", drain_seconds=0, force=True)
        with pytest.raises(openai.APIError, match="forced a change"):
            list(stream)
    server.admin.rollback()


def test_a_stream_on_retired_weights_fails_over_to_a_replica_that_still_has_them(server):
    with Reader(server, 0) as reader:
        reader.first(4)
        server.admin.quantize("int8")
        before = server.status()
        [victim] = [index for index, each in enumerate(before["replicas"]) if each["running"]]
        server.ranks(victim)[0].kill()
        wait_until(lambda: server.status()["failovers"] > before["failovers"])
        answer = reader.first(len(reader) + 20)
        assert server.status()["replicas"][1 - victim]["running"] == 2
    wait_until(lambda: server.status()["replicas"][victim]["restarts"] > before["replicas"][victim]["restarts"])
    server.admin.rollback()
    with Reader(server, 0) as undisturbed:
        assert undisturbed.first(len(answer[0])) == answer


def test_a_forced_change_interrupts_a_restart_whose_source_trickles(server, save):
    with http_server(save) as files:
        server.admin.load(files.url)
        stalled, released = stall_reads(files)
        server.ranks(1)[0].kill()
        wait_until(stalled.is_set)
        server.admin.rollback(force=True)
        released.set()


def test_a_replica_that_is_killed_after_a_change_returns_with_it(server, model):
    changed = server.admin.quantize("int4-32").version
    restarts = server.status()["replicas"][0]["restarts"]
    server.ranks(0)[0].kill()
    wait_until(lambda: server.status()["replicas"][0]["restarts"] > restarts)
    server.wait_until_ready()
    assert [replica["version"] for replica in server.status()["replicas"]] == [changed, changed]
    assert len({row["result"]["checksum"] for row in server.admin.rpc("checksum").results}) == 1
    assert ask(server)[1] == fresh_answers(model, quantize="int4-32")[changed][0]
    server.admin.rollback()


def test_a_replica_whose_source_is_gone_takes_another(server, model, tmp_path):
    with http_server(copy := shutil.copytree(model, tmp_path / "copy")) as web:
        server.admin.load(web.url)
        shutil.rmtree(copy)
        server.wait_for_log(f"A replica could not restart: {web.url}/model.safetensors is missing")
        wait_until(lambda: server.status()["source_faults"])
        server.ranks(0)[0].kill()
        server.wait_for_log(f"Replica r0 failed and will restart: rank 0: .*{web.url}")
    server.admin.load(model)
