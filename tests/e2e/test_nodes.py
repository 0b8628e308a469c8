"""A real Ray cluster across network namespaces. The last test leaves it in ruins."""

import contextlib
import json
import re
import shutil
import urllib.request
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import requests
from tritonclient.grpc import InferenceServerClient

import namespaces
from adapters import write_adapter
from balancing import OneRouter
from guide import URL, DeployGuide
from programs import installed
from serving import Server, alive, command_of, shardline, wait_until
from shardline import Client, OperationError
from traffic import Reader, ask, endless_stream, fresh_answers, outlive, short_of_memory, undisturbed
from updates import Trainer

pytestmark = pytest.mark.skipif(not namespaces.AVAILABLE, reason="needs root and iproute2")

ORIGIN = "https://app.example"
SETTINGS = f"""
kv-cache-tokens: {1 << 17}
grpc-port: 8001
allowed-origins: {ORIGIN}
chat-template: chat.jinja
log-format: json
scale-down-seconds: 86400
"""


@pytest.fixture(scope="module")
def network():
    with namespaces.Network(installed("redis-server", package="redis-server")) as network:
        network.join("a")
        network.join("b")
        yield network


@contextlib.contextmanager
def old_version(network, node):
    (folder := network.packages(node) / "shardline-0.0.9.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: shardline\nVersion: 0.0.9\n")
    yield
    shutil.rmtree(folder)


def actors(network, name):
    return [psutil.Process(pid) for pid in network.pids("head") if command_of(pid).startswith(f"ray::{name}")]


def holders(network):
    return [pid for node in ("head", "a", "b") for pid in network.pids(node) if "ray::HolderActor" in command_of(pid)]


def check_flags(guide):
    def tokenize(**body):
        headers = {"Origin": ORIGIN, "Authorization": f"Bearer {guide.env['SHARDLINE_API_KEY']}"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{URL}/tokenize", json.dumps(body).encode(), headers)
        ) as got:
            assert got.headers["Access-Control-Allow-Origin"] == ORIGIN
            return json.load(got)["tokens"]

    assert tokenize(messages=[{"role": "user", "content": "Hello there"}]) == tokenize(prompt="Hello there")
    with InferenceServerClient("127.0.0.1:8001") as client:
        assert client.is_server_ready()


def settings_of(guide):
    status = guide.status()
    names = ("version", "quantize", "min_replicas", "max_replicas", "asleep")
    models = [model.id for model in guide.client.models.list()]
    return {name: status[name] for name in names} | {"replicas": len(status["replicas"]), "models": models}


def begin_and_block(guide, operation):
    """If memory is short, an open stream keeps the change from ending."""
    wait_until(lambda: (now := guide.admin.operation(operation.id).progress) and now.stage.startswith("draining"))
    wait_until(lambda: any(each["state"] == "draining" and each["running"] for each in guide.status()["replicas"]))


def outlive_the_router(guide, network):
    """It dies in the middle of a change, which goes on."""
    ranks, key = guide.ranks(), guide.key_file.read_text()
    with short_of_memory(guide, network._folder), endless_stream(guide, "r1") as stream:
        begin_and_block(guide, quantizing := guide.admin.quantize("int8", wait=False))
        assert not guide.follow("kill -9").returncode
        with pytest.raises(Exception, match=r"(?i)connection"):
            list(stream)
    resumed = guide.admin.operations()[-1]
    assert guide.admin.wait(resumed.id).kind == "resume"
    assert guide.admin.operation(quantizing.id).state == "done"
    assert (guide.ranks(), guide.key_file.read_text(), guide.status()["quantize"]) == (ranks, key, "int8")
    assert ask(guide)[0] == guide.status()["version"]
    check_flags(guide)


def outlive_the_supervisor(guide, network):
    """It dies in the middle of a change, of which nothing holds."""
    before, answer = settings_of(guide), ask(guide)[:2]
    with short_of_memory(guide, network._folder), Reader(guide, 0) as reader:
        reader.first(4)
        begin_and_block(guide, rollback := guide.admin.rollback(wait=False))
        [supervisor] = actors(network, "ControllerActor")
        supervisor.kill()
        with pytest.raises(OperationError, match="The supervisor died"):
            guide.admin.wait(rollback.id)
        wait_until(lambda: all(each["state"] == "ready" for each in guide.status()["replicas"]))
        assert {version for choice in reader.first(len(reader) + 20) for version, *_ in choice} == {before["version"]}
    assert (settings_of(guide), ask(guide)[:2]) == (before, answer)


def refuse_replacements(guide, adapter):
    """It spoils the adapter's files."""
    start, ranks = "shardline serve --config shardline.yaml --ray-address auto --detach", guide.ranks()
    assert "tuned names an adapter" in guide.shell(f"{start} --replace --served-model-name tuned").stderr
    write_adapter(adapter, guide.source, seed=3)
    assert "differs in --adapters. Pass --replace" in guide.shell(start).stderr
    assert guide.ranks() == ranks


def test_the_deployment_guide_gives_a_service_that_outlives_its_router_and_its_supervisor(
    network, long_model, tmp_path
):
    (tmp_path / "chat.jinja").write_text("{% for each in messages %}{{ each.content }}{% endfor %}\r\n", "utf-8-sig")
    adapter = write_adapter(tmp_path / "flagged", long_model, seed=2)
    guide = DeployGuide(tmp_path, network.env, long_model, f"{SETTINGS}adapters: flagged={adapter}\n")
    with old_version(network, "b"):
        refused = guide.follow("--detach")
        assert refused.returncode == 1
        assert re.search(rf"Node {network.address('b')} .* it has Shardline 0.0.9", refused.stderr)
        assert network.address("a") not in refused.stderr
    try:
        assert not guide.follow("--detach").returncode
        assert f"http://{network.address('head')}:8000" in guide.follow("/v1/completions").stdout
        assert not guide.follow("admin scale").returncode
        guide.admin.scale("1:2")  # at its most and never calm for long enough, it stays at 2 however slow the machine
        guide.admin.add_adapter("tuned", write_adapter(tmp_path / "adapter", long_model))
        first = settings_of(guide)
        assert (first["min_replicas"], first["max_replicas"], first["replicas"]) == (1, 2, 2)
        actors(network, "DetachedRouter")[0].suspend()
        wait_until(lambda: re.search(r"The router \(pid \d+\) is stopped", guide.log))
        outlive_the_router(guide, network)
        outlive_the_supervisor(guide, network)

        guide.admin.sleep()
        ranks, before, old_client = guide.ranks(), settings_of(guide), guide.client
        guide.rename("renamed")
        first["models"] = before["models"] = ["renamed", "flagged", "tuned"]
        assert not guide.follow("--replace").returncode
        assert (guide.ranks(), settings_of(guide)) == (ranks, before)
        with pytest.raises(openai.AuthenticationError):
            old_client.models.list()
        guide.admin.wake()
        guide.admin.rollback()
        assert (settings_of(guide), ask(guide)[0]) == (first, first["version"])
        assert guide.client.completions.create(model="tuned", prompt="Hi", max_tokens=2).model == "tuned"
        with pytest.raises(OperationError, match="names the model itself"):
            guide.admin.add_adapter("renamed", adapter)
        refuse_replacements(guide, adapter)

        keys = (guide.key_file.read_text(), guide.env["SHARDLINE_API_KEY"], old_client.api_key)
        logs = Path(network.env["RAY_TMPDIR"], "ray/session_latest/logs").rglob("*")
        seen = [guide.output, *(file.read_text(errors="replace") for file in logs if file.is_file())]
        seen += [command_of(pid) for node in ("head", "a", "b") for pid in network.pids(node)]
        assert not any(key in text for key in keys for text in seen)
        assert "Traceback" not in guide.log and "The supervisor was lost" in guide.messages()
        family = [*ranks, *actors(network, "ControllerActor"), *actors(network, "DetachedRouter")]
        assert len(holders(network)) == 3
        guide.admin.scale(1)
        wait_until(lambda: len(holders(network)) == 2)  # or Ray's autoscaler would keep the idle node
    finally:
        stopped = guide.follow("service stop")
        print(guide.log)
    assert (stopped.returncode, guide.key_file.exists(), len(family), guide.unrun) == (0, False, 4, [])
    wait_until(lambda: not any(map(alive, family)) and not holders(network))
    wait_until(lambda: not list(Path(network.env["RAY_TMPDIR"]).glob("shardline-held-*")))


def test_routers_spread_over_the_nodes_and_serve_on_while_their_coordinator_is_replaced(network, long_model, tmp_path):
    def command(*arguments):
        result = shardline(*arguments, "--ray-address", namespaces.HEAD, env=network.env | keys)
        assert result.returncode == 0, result.stderr
        return result.stdout

    keys = {"SHARDLINE_API_KEY": "api-key", "SHARDLINE_ADMIN_KEY": "admin-key"}
    server = SimpleNamespace(model=str(long_model), api_key="api-key", admin_key="admin-key")
    flags = ["--routers", 2, "--host", "0.0.0.0", "--kv-cache-tokens", 1 << 15, "--state-dir", tmp_path, "--detach"]
    try:
        (keys_file := tmp_path / "keys.yaml").write_text("keys: [{name: other, key: another-key}]\n")
        command("serve", long_model, *flags, "--api-keys-file", keys_file)
        [service] = json.loads(command("service", "status", "--json"))
        nodes = [each["node"] for each in service["routers"]]
        assert nodes[0] == network.address("head") != nodes[1]
        home, remote, streaming = (OneRouter(server, n, f"http://{nodes[n - 1]}:8000") for n in (1, 2, 2))
        network.hide("a" if nodes[1] == network.address("a") else "b", tmp_path)
        stored = remote.client.responses.create(model=server.model, input="Hi", max_output_tokens=16)
        assert home.client.responses.retrieve(stored.id).output == stored.output
        updated = Client(remote.url, admin_key="admin-key").update_weights(Trainer(long_model).step())
        assert ask(home)[0] == updated.version

        with Reader(streaming, 0) as reader:
            reader.first(4)
            boot = home.admin("dashboard")["boot_id"]
            psutil.Process(service["router_pid"]).kill()
            wait_until(lambda: (page := home.admin("dashboard"))["boot_id"] != boot and len(page["routers"]) == 2)
            wait_until(
                lambda: home.status()["open_requests"] == 1 and all(each["up"] for each in remote.status()["routers"])
            )
            reader.first(len(reader) + 8)
        assert [each["pid"] for each in home.status()["routers"]] == [each["pid"] for each in service["routers"]]
        assert remote.client.responses.retrieve(stored.id).output == stored.output

        psutil.Process(service["routers"][1]["pid"]).kill()  # its node no longer has the file of keys
        wait_until(lambda: [each["node"] for each in home.status()["routers"] if each["up"]] == nodes[:1] * 2)
        assert re.search(rf"Router 2 has failed on node {nodes[1]}: .*keys.yaml", Path(service["log"]).read_text())
        assert len(actors(network, "MemberActor")) == 2
    finally:
        command("service", "stop", "--force")
    wait_until(lambda: not actors(network, "MemberActor"))


def test_a_detached_service_and_its_streams_outlive_a_head_on_redis(network, long_model, tmp_path):
    def stream():
        client = Client(URL, guide.env["SHARDLINE_API_KEY"], resume_seconds=240)
        body = {"prompt": "Hi", "seed": 1, "logprobs": 1, "max_tokens": 30_000, "ignore_eos": True}
        return (chunk["choices"] for chunk in client.stream("/v1/completions", **body))

    def generated_tokens():
        metrics = requests.get(f"{URL}/metrics", headers={"Authorization": f"Bearer {guide.client.api_key}"})
        return int(float(re.search(r"(?m)^shardline_generated_tokens_total.* (.*)", metrics.text)[1]))

    guide = DeployGuide(tmp_path, network.env, long_model, f"kv-cache-tokens: {1 << 15}\n")
    try:
        assert not guide.follow("--detach").returncode
        guide.admin.quantize("int8")
        ranks, before = guide.ranks(), settings_of(guide)
        with contextlib.closing(stream()) as chunks:
            read = [next(chunks)]
            guide.admin.pause()  # so that the stream cannot end before the head does
            sent = generated_tokens()
            with network.head_down():
                assert all(map(alive, ranks))
            wait_until(lambda: not guide.shell("shardline service status").returncode)
            guide.admin.resume()
            read += islice(chunks, sent + 20)
        with contextlib.closing(stream()) as chunks:
            assert read == list(islice(chunks, len(read)))
        assert (guide.ranks(), settings_of(guide)) == (ranks, before)
        guide.admin.scale(2), guide.admin.rollback()
        assert ask(guide)[0] != before["version"]
        assert "Traceback" not in guide.log
        ranks = guide.ranks()
    finally:
        stopped = guide.follow("service stop")
        print(guide.log)
    assert not stopped.returncode
    wait_until(lambda: not any(map(alive, ranks)) and not holders(network))


def test_a_server_does_not_start_without_an_adapter_that_its_ranks_cannot_read(network, long_model, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", long_model)
    for node in "ab":
        network.hide(node, adapter)
    flags = ["--ray-address", namespaces.HEAD, "--port", 0, "--kv-cache-tokens", 1 << 15, "--adapters", f"a={adapter}"]
    refused = shardline("serve", long_model, *flags, env=network.env)
    assert refused.returncode == 1
    assert re.search(rf"Replica r0 could not start: .*{adapter}", refused.stderr), refused.stderr


def test_stages_go_on_different_nodes_and_tp_stays_inside_each(network, long_model):
    def stages():
        found = {(rank["stage"], rank["node"]) for rank in server.status()["replicas"][0]["ranks"]}
        return [sorted(each) for each in zip(*found, strict=True)]

    flags = ["--ray-address", namespaces.HEAD, "--pp", 2, "--kv-cache-tokens", 1 << 15]
    with Server(long_model, *flags, env=network.env) as server:
        for tp in 1, 2:
            assert stages() == [[0, 1], [network.address("a"), network.address("b")]]
            version, logprobs, _ = ask(server)
            assert logprobs == fresh_answers(long_model, tp=tp)[version][0]
            if tp == 1:
                with undisturbed(server):
                    actors(network, "ControllerActor")[0].kill()
                server.admin.reshard(2)
        assert "Warning: it spans" not in server.log


def test_a_replica_spans_nodes_and_no_request_is_lost_with_a_node_or_its_link(network, long_model, tmp_path):
    def nodes(replica):
        return sorted(rank["node"] for rank in server.status()["replicas"][replica]["ranks"])

    flags = ["--ray-address", namespaces.HEAD, "--tp", 2, "--kv-cache-tokens", 1 << 15]
    with Server(long_model, *flags, env=network.env) as server:
        assert nodes(0) == [network.address("a"), network.address("b")]
        assert actors(network, "ControllerActor")
        server.wait_for_log("Warning: it spans 2 nodes")
        version, logprobs, _ = ask(server)
        assert logprobs == fresh_answers(long_model, tp=2)[version][0]

        network.hide("b", copy := shutil.copytree(long_model, tmp_path / "copy"))
        with pytest.raises(OperationError, match=rf"^Node {network.address('b')} .* cannot read the model: {copy}"):
            server.admin.load(copy)
        # From here on, every rank that starts reads these weights from the head's holder.
        trainer = Trainer(long_model)
        version = server.admin.update_weights(trainer.step(), transport="stream").version
        [expected] = fresh_answers(trainer.save(tmp_path / "trained"), tp=2).values()
        assert ask(server)[:2] == (version, expected[0])
        with undisturbed(server):
            actors(network, "ControllerActor")[0].kill()
        outlive(server, lambda: server.ranks()[0].kill(), streams=1)

        with pytest.raises(OperationError, match="did not have 2 free CPUs"):
            server.admin.scale(2, drain_seconds=1)
        scaling = server.admin.scale(2, wait=False)
        with old_version(network, "c"):
            network.join("c", cores=2)
            server.wait_for_log(rf"Node {network.address('c')} .* it has Shardline 0.0.9")
            assert ([fault["address"] for fault in server.status()["node_faults"]], nodes(1)) == (
                [network.address("c")],
                [],
            )
        server.admin.wait(scaling.id)
        assert (nodes(1), server.status()["node_faults"]) == ([network.address("c")] * 2, [])

        outlive(server, lambda: network.cut("b"))
        server.wait_for_log("Replica r0 failed and will restart: rank ")
        outlive(server, lambda: network.kill("c"), streams=2)  # which leaves one core for both ranks
        assert nodes(0) == [network.address("a")] * 2

        [head] = [pid for pid in network.pids("head") if command_of(pid).split(" ")[0].endswith("/gcs_server")]
        with Reader(server, 0) as reader, pytest.raises(openai.APIError, match="shutting down"):
            psutil.Process(head).kill()
            reader.first(30_000)
        assert (server.process.wait(60), f"head at {namespaces.HEAD} is gone" in server.log) == (1, True)
        assert "Traceback" not in server.log
