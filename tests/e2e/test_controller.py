"""What the controller keeps, and cleans up, when an operation is cancelled, a source goes, or it is restarted."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from adapters import write_adapter
from saving import flip
from serving import Server, alive, command_of, shardline, wait_until
from shardline import OperationError
from stores import http_server
from traffic import Reader, Traffic, ask, undisturbed


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    with http_server(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture(scope="module")
def running(long_model, files, tmp_path_factory):
    """The folder that it started from is gone."""
    folder = shutil.copytree(long_model, tmp_path_factory.mktemp("first") / "model")
    with Server(folder, "--kv-cache-tokens", 1 << 17, "--admin-paths", f"{files.folder},{files.url}") as server:
        shutil.rmtree(folder)
        yield server


def url_of(files, path):
    return f"{files.url}/{path.relative_to(files.folder)}"


@contextmanager
def trickling(files, suffix=".safetensors"):
    files.stalled.clear()
    files.trickle, files.only = True, suffix
    try:
        yield
    finally:
        files.trickle = False


def ask_tuned(server):
    reply = server.client.completions.create(model="tuned", prompt="Hi", temperature=0, logprobs=0, max_tokens=2)
    return reply.choices[0].logprobs.token_logprobs


def cancelled(server, operation):
    with pytest.raises(OperationError, match="It was cancelled by") as failure:
        server.admin.wait(operation.id)
    return failure.value.operation.error.code == "cancelled"


def test_a_load_that_trickles_gives_way_to_a_cancel_and_to_a_forced_rollback(running, files, tmp_path):
    def begin():
        loading = running.admin.load(url_of(files, save), wait=False)
        wait_until(files.stalled.is_set)
        return loading

    def admin(*arguments):
        return shardline("admin", *arguments, "--url", running.url, env=running.env)

    first, ranks = running.status()["version"], running.ranks()
    running.admin.save(save := tmp_path / "save")
    quantized = running.admin.quantize("int8").version
    with Traffic(running) as traffic:
        with trickling(files, ".json"):  # the controller reads these, and a rank the weights
            loading, result = begin(), admin("cancel")
            assert result.stdout == f"{loading.id} (load) is cancelled.\n", result.stderr
            assert cancelled(running, loading)
        with trickling(files):
            loading, result = begin(), admin("rollback", "--force", "--drain-seconds", 0)
            assert f"{loading.id} did not take effect, so the version is still {quantized}" in result.stdout
            assert cancelled(running, loading)
    assert traffic.answers.keys() == {quantized}
    assert (running.admin.rollback().version, running.ranks()) == (first, ranks)


def test_any_cancelled_change_leaves_the_replica_and_its_stream_as_they_were(running, files, long_model, tmp_path):
    def cancel_once_it_reads(change, *arguments):
        with trickling(files):
            operation = change(*arguments, wait=False)
            wait_until(files.stalled.is_set)
            assert admin.cancel(operation.id).error.code == "cancelled"

    def replicas():
        status = running.status()
        return [(each["state"], each["version"]) for each in status["replicas"]], status["adapters"], running.ranks()

    admin, adapter = running.admin, url_of(files, write_adapter(tmp_path, long_model))
    version = admin.load(url_of(files, long_model / "model.safetensors")).version
    before = replicas()
    with Reader(running, 0) as reader:
        reader.first(4)
        for change in (admin.quantize, "int8"), (admin.reshard, 2), (admin.scale, 2), (admin.add_adapter, "a", adapter):
            cancel_once_it_reads(*change)
            assert replicas() == before
        sleeping = admin.sleep(wait=False)
        wait_until(lambda: running.status()["replicas"][0]["state"] == "draining")
        assert (admin.cancel(sleeping.id).error.code, replicas()) == ("cancelled", before)
        assert {each for each, *_ in reader.first(len(reader) + 20)[0]} == {version}
    admin.sleep()
    cancel_once_it_reads(admin.wake)
    assert running.status()["asleep"]
    admin.wake()
    admin.rollback()


def test_a_cancelled_save_leaves_nothing_and_can_be_tried_again(running, tmp_path):
    [rank], target = running.ranks(), tmp_path / "save"
    rank.suspend()
    try:
        saving = running.admin.save(target, wait=False)
        wait_until(lambda: running.admin.operation(saving.id).progress.stage == "waiting for replicas")
        running.admin.cancel(saving.id, wait=False)
    finally:
        rank.resume()
    assert cancelled(running, saving)
    assert not target.exists()
    running.admin.save(target)


def test_a_stopped_controller_and_grammar_checker_are_resumed_and_no_rank_restarts(running):
    def choose(word):
        extras = {"structured_outputs": {"choice": [word]}}
        return running.client.completions.create(model=running.model, prompt="Hi", extra_body=extras).choices[0].text

    assert choose("yes") == "yes"
    [checker] = [each for each in running.family() if "grammar.compiler" in command_of(each.pid)]
    controller, ranks = running.controller(), running.ranks()
    for process in (controller, checker):
        process.suspend()
        wait_until(lambda process=process: process.status() == psutil.STATUS_STOPPED)
    assert choose("no") == "no"
    running.admin.flush_cache()
    assert f"The supervisor (pid {controller.pid}) is stopped" in running.log
    assert (running.controller(), running.ranks()) == (controller, ranks)


def test_a_removal_is_undone_by_a_cancel_and_not_by_the_controllers_death(running, long_model, tmp_path):
    def names():
        return [model.id for model in running.client.models.list()]

    def begin():
        removing = running.admin.remove_adapter("tuned", wait=False)
        wait_until(lambda: "tuned" not in names())
        assert running.admin.operation(removing.id).state == "running"
        return removing

    running.admin.add_adapter("tuned", write_adapter(tmp_path, long_model))
    endless = {"prompt": [1] * 40, "max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}
    before = ask_tuned(running)
    with running.client.completions.create(model="tuned", **endless):
        assert running.admin.cancel(begin().id).state == "failed"
        assert ask_tuned(running) == before
        removing, ranks = begin(), running.ranks()
        running.controller().kill()
        assert running.admin.wait(removing.id).state == "done"
    assert "tuned" not in names()
    running.admin.flush_cache()
    assert running.ranks() == ranks


def test_replicas_serve_without_a_controller_and_the_next_one_adopts_them(running):
    def hold_next_controller():
        with suppress(ValueError, psutil.Error):
            if (found := running.controller()) != first:
                found.suspend()
                return found
        return None

    running.admin.reshard(2)
    first, answer = running.controller(), ask(running)[:2]
    with undisturbed(running) as reader:
        first.kill()
        second = wait_until(hold_next_controller)
        assert (ask(running)[:2], running.health()) == (answer, 200)
        reader.first(len(reader) + 20)
        second.kill()
    running.ranks()[1].kill()  # the adopted ranks are watched, and can be changed
    running.wait_for_log("Replica r0 failed and will restart: rank 1 died")
    running.admin.reshard(1)
    wait_until(lambda: sum("RankActor" in command_of(each.pid) for each in filter(alive, running.family())) == 1)


def test_a_change_that_dies_with_the_controller_is_undone_in_the_same_ranks(running, files, long_model):
    def held():
        return running.status()["version"], running.admin.rpc("memory").results[0]["result"]["weight_bytes"]

    wait_until(lambda: not running.status()["retired"])
    before, ranks = held(), running.ranks()
    with undisturbed(running), trickling(files):
        loading = running.admin.load(url_of(files, long_model / "model.safetensors"), wait=False)
        wait_until(files.stalled.is_set)
        running.controller().kill()
        with pytest.raises(OperationError, match="The supervisor died"):
            running.admin.wait(loading.id)
    assert held() == before
    running.admin.sleep()
    running.controller().kill()
    running.admin.wake()
    assert (held(), running.ranks()) == (before, ranks)


def die_in_a_save(server, target):
    """Kills the controller, and checks that the save fails and leaves no files."""
    [rank] = server.ranks()
    rank.send_signal(signal.SIGSTOP)
    try:
        saving = server.admin.save(target, wait=False)
        wait_until(lambda: server.admin.operation(saving.id).progress.stage == "waiting for replicas")
        assert target.exists()
        server.controller().kill()
    finally:
        rank.kill()
    with pytest.raises(OperationError, match="The supervisor died"):
        server.admin.wait(saving.id)
    wait_until(lambda: not target.exists())
    server.admin.flush_cache()  # it waits for the new replica


def test_deleted_and_rewritten_sources_outlast_a_controller_that_dies_in_a_save(running, long_model, tmp_path):
    def answers():
        return ask(running)[:2], ask_tuned(running)

    def holder():
        [found] = [each for each in filter(alive, running.family()) if "ray::HolderActor" in command_of(each.pid)]
        return found

    def held():
        [sweeper] = wait_until(holder().children)
        return sorted(link.name for link in Path(sweeper.cmdline()[-1]).glob("*/*") if link.exists())

    admin, adapter = running.admin, write_adapter(tmp_path / "lora", long_model)
    admin.load(folder := shutil.copytree(long_model, tmp_path / "out"))
    admin.add_adapter("tuned", adapter)
    first = answers()
    for position in (-1, -2):  # in place, so that open files and hard links change too
        flip(folder / "model.safetensors", position)
    admin.load(folder)
    second = answers()
    assert second[0][1] != first[0][1]

    shutil.rmtree(folder), shutil.rmtree(adapter)
    die_in_a_save(running, tmp_path / "save")
    assert answers() == second
    admin.rollback()
    assert (answers(), running.status()["source_faults"]) == (first, [])

    assert held() == ["adapter_config.json", "adapter_model.safetensors", "model.safetensors", "model.safetensors"]
    admin.remove_adapter("tuned"), admin.quantize("int8")
    assert held() == ["model.safetensors"]
    with pytest.raises(OperationError, match="outside --admin-paths"):
        admin.save(tmp_path.parent.with_name("elsewhere"))

    broken = shutil.copytree(long_model, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 1000)  # only a rank finds this
    with pytest.raises(OperationError, match="not a whole safetensors file"):
        admin.load(broken)
    assert [each.error.code for each in admin.operations()[-2:]] == ["refused"] * 2
    assert held() == ["model.safetensors"]

    holder().kill()
    running.wait_for_log(f"A replica could not restart: {folder}/model.safetensors is missing")
    assert wait_until(lambda: running.status()["source_faults"])[1].startswith("A rollback would fail")
    admin.load(long_model), admin.quantize("none")
    wait_until(lambda: not running.status()["source_faults"])


# It runs in a process of its own, since Ray reads its variables as it is imported.
TWO_ROUTERS = """
import asyncio, json, os, sys
from shardline_cluster.connection import connect
from shardline_cluster.control.startup import find_nodes, first_states, pin_models
from shardline_core.settings import ServeSettings

async def shell_of(service, folder, environment):
    from shardline_cluster.control.actor import find_or_start_controller
    from shardline_cluster.control.followers import LONE

    controller = find_or_start_controller(service, folder, environment)
    await controller.catalog.remote(0, LONE)
    return await controller.__ray_call__.remote(
        lambda _: [os.getcwd(), {name: value for name, value in os.environ.items() if name.startswith(("S3_", "AWS_"))}]
    )

settings = ServeSettings(model=sys.argv[1])
pinned = pin_models(settings)
with connect(None):
    from shardline_cluster.control.desired import write_first_state
    from shardline_cluster.ray_compat import kv_get, kv_list
    from shardline_cluster.service import NAMESPACE, Service

    service = Service.of_this_job()
    write_first_state(service, first_states(settings, pinned, find_nodes(settings, pinned)))
    seen = [
        asyncio.run(shell_of(service, sys.argv[1], {"AWS_PROFILE": "first"})),
        asyncio.run(shell_of(service, sys.argv[2], {"AWS_SECRET_ACCESS_KEY": "a-rotated-secret"})),
    ]
    ledger = b"".join(kv_get(key, namespace=NAMESPACE) for key in kv_list("", namespace=NAMESPACE))
    print(json.dumps([*seen, len(ledger), b"a-rotated-secret" in ledger]), flush=True)
os._exit(0)
"""


def test_sources_are_read_as_the_latest_routers_shell_would_and_its_secrets_are_encrypted(long_model, tmp_path):
    command = [sys.executable, "-c", TWO_ROUTERS, long_model, tmp_path]
    result = subprocess.run(
        command, env=os.environ | {"S3_ACCESS_KEY_ID": "the-node's"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    first, second, ledger_bytes, readable = json.loads(result.stdout)
    assert first == [str(long_model), {"AWS_PROFILE": "first"}]
    assert second == [str(tmp_path), {"AWS_SECRET_ACCESS_KEY": "a-rotated-secret"}]
    assert ledger_bytes
    assert not readable
