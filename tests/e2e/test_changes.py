"""Changing a server's weights while it serves."""

import json
import shutil

import openai
import pytest

from adapters import PeftOracle, write_adapter
from ggufs import write_gguf
from serving import Server, alive, shardline, wait_until
from shardline import OperationError
from shardline_workers.checkpoints.formats.manifest import MANIFEST
from stores import http_server, shared_s3_server
from tiny import SMOL, SMOL_VOCABULARY, write_servable_model
from traffic import PROMPTS, Reader, Traffic, ask, endless_stream, fresh_answers, short_of_memory, undisturbed


def weight_bytes(server):
    return sum(rank["weight_bytes"] for replica in server.status()["replicas"] for rank in replica["ranks"])


def private_bytes(server):
    return sum(row["result"]["private_bytes"] for row in server.admin.rpc("memory").results)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("other"), hidden_size=96, num_hidden_layers=3)


@pytest.fixture(scope="module")
def calibration_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("calibrated")


@pytest.fixture(scope="module")
def single(tiny_model, calibration_cache):
    with Server(tiny_model, "--kv-cache-tokens", 1 << 17, "--calibration-cache", calibration_cache) as server:
        yield server


@pytest.fixture
def server(single, tiny_model):
    """One replica of the tiny model at TP 1, whatever the last test did."""
    first = single.status()["version"]
    yield single
    single.admin.wake()
    if single.status()["version"] != first:
        single.admin.load(tiny_model)
    if single.status()["quantize"] != "none":
        single.admin.quantize("none")
    if single.status()["replicas"][0]["tp"] > 1:
        single.admin.reshard(1)


def change_under_traffic(server, model, other_model, target, saved):
    """`saved` gives a folder with the save, for a fresh replica to read."""
    admin, expected = server.admin, fresh_answers(model)
    with Traffic(server) as traffic:

        def served(operation):
            assert operation.version == server.status()["version"] == ask(server)[0]
            wait_until(lambda: traffic.check() or len(traffic.answers[operation.version]) >= 8)
            return operation.version

        served(admin.flush_cache())
        served(admin.quantize("int4-32"))
        admin.save(target)
        served(admin.load(other_model))
        from_save = served(admin.load(target))
        resharded = served(admin.reshard(2))
        assert [len(replica["ranks"]) for replica in server.status()["replicas"]] in ([2], [2, 2])
        assert served(admin.rollback()) == from_save != resharded

    expected |= fresh_answers(model, quantize="int4-32") | fresh_answers(other_model, quantize="int4-32")
    expected |= fresh_answers(saved()) | fresh_answers(saved(), tp=2)
    assert traffic.answers.keys() == expected.keys()
    assert len(expected) == 5
    for version, answers in traffic.answers.items():
        assert all(logprobs == expected[version][index] for index, logprobs in answers)


def test_one_replica_changes_under_traffic_and_no_request_fails(server, tiny_model, other_model, tmp_path):
    change_under_traffic(server, tiny_model, other_model, tmp_path / "save", lambda: tmp_path / "save")


def test_two_replicas_change_under_traffic_through_s3_and_no_request_fails(tiny_model, other_model, tmp_path):
    s3 = shared_s3_server()
    with Server(tiny_model, "--replicas", 2, "--kv-cache-tokens", 4096, env=s3.env) as server:

        def download():
            for key in s3.keys("changes"):
                (tmp_path / key).parent.mkdir(exist_ok=True)
                (tmp_path / key).write_bytes(s3.client.get_object(Bucket=s3.bucket, Key=key)["Body"].read())
            return tmp_path / "changes"

        change_under_traffic(server, tiny_model, other_model, f"{s3.uri}/changes", download)
        assert s3.env["S3_SECRET_ACCESS_KEY"] not in server.log


def retired(server):
    return [(each["version"], each["requests"]) for each in server.status()["retired"]]


def test_streams_keep_their_weights_through_changes_and_crashes_while_new_requests_get_the_new(server, long_model):
    admin = server.admin
    admin.load(long_model)
    first_version, expected = admin.reshard(2).version, fresh_answers(long_model, quantize="int8")
    with Reader(server, 0) as first:
        first.first(4)
        second_version = admin.reshard(1).version
        assert (retired(server), len(server.ranks())) == ([(first_version, 1)], 2)
        assert len(admin.rpc("checksum").results) == 1
        with Reader(server, 1) as second:
            second.first(4)
            newest = admin.quantize("int8").version
            assert ask(server)[:2] == (newest, expected[newest][0])
            failovers = server.status()["failovers"]
            server.ranks()[1].kill()
            wait_until(lambda: server.status()["failovers"] > failovers)
            wait_until(lambda: len(server.status()["replicas"][0]["retired"]) == 2)
            assert ask(server)[:2] == (newest, expected[newest][0])
            for reader in first, second:
                reader.first(len(reader) + 20)
            with undisturbed(server):
                server.controller().kill()
            answers = [reader.first(len(reader) + 20) for reader in (first, second)]
            assert ask(server)[:2] == (newest, expected[newest][0])
            assert retired(server) == [(first_version, 1), (second_version, 1)]
            assert sorted(server.status()["replicas"][0]["retired"]) == sorted([first_version, second_version])
        wait_until(lambda: retired(server) == [(first_version, 1)])
    wait_until(lambda: not retired(server) and len(server.ranks()) == 1)
    held = weight_bytes(server)
    admin.quantize("int8")
    assert weight_bytes(server) == held
    admin.quantize("none")
    for seed, tp in (1, 1), (0, 2):
        admin.reshard(tp)
        with Reader(server, seed) as fresh:
            assert fresh.first(len(answers[seed][0])) == answers[seed]


def test_only_force_ends_a_stream_on_retired_weights_and_a_drain_refuses_by_name(server, long_model):
    admin = server.admin
    admin.load(long_model)
    with endless_stream(server) as stream:
        changed = admin.quantize("int8", drain_seconds=0)
        assert retired(server) == [(changed.previous_version, 1)]
        with short_of_memory(server), pytest.raises(OperationError, match="earlier weights were still running"):
            admin.rollback(drain_seconds=0.1)
        with short_of_memory(server), pytest.raises(OperationError, match="had not ended"):
            admin.rollback(force=True, drain_seconds=2, timeout_seconds=0.5)
        with pytest.raises(OperationError, match="still had requests running"):  # past that rollback's deadline
            admin.sleep(drain_seconds=2)
        admin.rollback(drain_seconds=0, force=True)
        assert retired(server) == []
        with pytest.raises(openai.APIError, match="forced a change"):
            list(stream)
    with short_of_memory(server), endless_stream(server) as stream:
        draining = admin.quantize("int8", wait=False)
        wait_until(lambda: server.status()["replicas"][0]["state"] == "draining")
        with pytest.raises(openai.InternalServerError, match=rf"quantize \({draining.id}\).*draining r0") as refusal:
            while True:  # the router may not have heard of the pause yet
                ask(server)
        assert (refusal.value.status_code, "Retry-After" in refusal.value.response.headers) == (503, True)
    assert admin.wait(draining.id).version == ask(server)[0]


def test_no_cached_block_outlives_its_version_or_a_flush(server):
    def cached_twice():
        return [ask(server)[2] for _ in range(2)]

    server.admin.flush_cache()
    assert cached_twice() == [0, 48]
    for change in (lambda: server.admin.quantize("int8"), server.admin.rollback, server.admin.flush_cache):
        change()
        assert cached_twice() == [0, 48]


def test_quantizing_starts_from_the_source_so_going_back_loses_nothing(server):
    before, held, checksum = ask(server)[:2], weight_bytes(server), server.admin.rpc("checksum").summary
    server.admin.quantize("int4-64")
    assert weight_bytes(server) < held / 2
    assert server.admin.rpc("checksum").summary != checksum
    server.admin.quantize("none")
    assert (ask(server)[:2], weight_bytes(server), server.admin.rpc("checksum").summary) == (before, held, checksum)


def test_calibrating_shows_progress_and_a_restarted_replica_has_the_same_bits(server, calibration_cache):
    source, started = server.status()["source"], server.admin.quantize("int4-32", calibrate="auto", wait=False)
    wait_until(lambda: "calibrat" in str(server.admin.operation(started.id).progress))
    assert ask(server)[1]  # it serves meanwhile
    server.admin.wait(started.id)
    status, answer = server.status(), ask(server)[:2]
    assert (status["quantize"], status["calibrated"], status["source"]) == ("int4-32", True, source)
    checksum = server.admin.rpc("checksum").summary
    shutil.rmtree(calibration_cache)  # as if another server had needed its room
    (rank := server.ranks()[0]).kill()
    wait_until(lambda: not alive(rank))
    assert ask(server)[:2] == answer
    server.admin.reshard(2)
    assert server.admin.rpc("checksum").summary == checksum
    server.admin.quantize("int4-32")
    assert not server.status()["calibrated"] and server.admin.rpc("checksum").summary != checksum


def test_a_quantized_save_keeps_its_scheme_and_checksum_at_any_tp_size(server, tmp_path):
    admin, key = server.admin, tmp_path / "key"
    assert shardline("admin", "keygen", key).returncode == 0
    admin.quantize("int4-32")
    admin.reshard(2)
    checksum = admin.rpc("checksum").summary
    assert len(admin.save(tmp_path / "save", format="tensorizer", key_file=key).results) == 2
    admin.quantize("int8")
    admin.load(tmp_path / "save", key_file=key)
    assert server.status()["quantize"] == "int4-32"
    with pytest.raises(OperationError, match="already quantized"):
        admin.quantize("none")
    for tp in (3, 1):
        leaving = server.ranks()[tp:]
        admin.reshard(tp)
        assert admin.rpc("checksum").summary == checksum
        wait_until(lambda leaving=leaving: not any(map(alive, leaving)))
    assert key.read_text().strip() not in server.log


def test_weights_that_come_alone_take_the_served_config_and_tokenizer(server, tiny_model, other_model, tmp_path):
    before = ask(server)
    server.admin.load(shutil.copy(tiny_model / "model.safetensors", tmp_path / "step-100.safetensors"))
    assert server.status()["source"] == str(tmp_path / "step-100.safetensors")
    after = ask(server)
    assert (after[0] != before[0], after[1]) == (True, before[1])
    server.admin.save(tmp_path / "save")
    assert fresh_answers(tmp_path / "save").popitem()[1][0] == before[1]
    with pytest.raises(OperationError, match="its config has no place for"):
        server.admin.load(shutil.copy(other_model / "model.safetensors", tmp_path / "other.safetensors"))


def test_a_sleeping_server_frees_its_weights_refuses_and_wakes_with_a_change(server, other_model):
    before = ask(server)[:2]
    server.admin.sleep()
    assert (server.status()["replicas"][0]["state"], weight_bytes(server), server.health()) == ("asleep", 0, 503)
    with pytest.raises(openai.InternalServerError, match="asleep"):
        ask(server)
    with pytest.raises(OperationError, match="asleep"):
        server.admin.rpc("checksum")
    server.admin.wake()
    assert ask(server)[:2] == before

    server.admin.sleep()
    server.admin.load(other_model)
    assert server.health() == 503
    server.admin.wake()
    version, logprobs, _ = ask(server)
    assert logprobs == fresh_answers(other_model)[version][0]


def test_a_server_whose_source_is_gone_keeps_its_weights_while_it_sleeps(server, tiny_model, tmp_path):
    with http_server(copy := shutil.copytree(tiny_model, tmp_path / "copy")) as files:
        server.admin.load(files.url)
        before = ask(server)[:2]
        shutil.rmtree(copy)
        server.admin.sleep()
        with pytest.raises(OperationError, match="only copy"):
            server.admin.load(tiny_model)
    server.admin.wake()
    assert ask(server)[:2] == before


def test_a_source_that_goes_during_sleep_can_be_replaced(server, tiny_model, tmp_path):
    with http_server(copy := shutil.copytree(tiny_model, tmp_path / "copy")) as files:
        write_adapter(copy / "a", tiny_model)
        server.admin.load(files.url)
        server.admin.add_adapter("a", f"{files.url}/a")
        before = ask(server)[1]
        server.admin.sleep()
        shutil.rmtree(copy)
        with pytest.raises(OperationError, match="is missing"):
            server.admin.wake()
        with pytest.raises(OperationError, match="remove it first"):
            server.admin.load(tiny_model)
    server.admin.remove_adapter("a")
    server.admin.load(tiny_model)
    server.admin.wake()
    assert ask(server)[1] == before


def test_twenty_swaps_leak_nothing(server):
    def held():
        [rank] = server.ranks()
        return rank.num_fds(), rank.num_threads(), weight_bytes(server)

    server.admin.quantize("int8")
    for _ in range(4):
        server.admin.rollback()
        ask(server)
    before, memory = held(), private_bytes(server)
    for _ in range(20):
        server.admin.rollback()
        ask(server)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert private_bytes(server) - memory < 2 * weight_bytes(server)  # two lost copies, of twenty, would show


def test_the_command_line_changes_a_server_and_lists_who_did(server, tmp_path):
    def admin(*arguments):
        return shardline("admin", "--url", server.url, *arguments, env=server.env | {"LOGNAME": "ops"}, cwd=tmp_path)

    assert "GB/s; a rank's peak memory" in admin("load", SMOL).stdout
    assert str(tmp_path / "save") in admin("save", "save").stdout
    assert (tmp_path / "save" / MANIFEST).exists()
    refused = admin("save", "save")
    assert (refused.returncode, "overwrite" in refused.stderr) == (1, True)
    assert json.loads(admin("load", "save", "--json").stdout)["state"] == "done"
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in "".join(server.admin.chat(question, temperature=0, max_tokens=12))
    assert json.loads(admin("rpc", "memory").stdout)[0]["result"]["weight_bytes"] == weight_bytes(server)
    lines = admin("operations").stdout.splitlines()[-5:]
    assert [line.split()[2:5] for line in lines[:3]] == [
        [state, "ops@127.0.0.1", kind] for state, kind in [("done", "load"), ("done", "save"), ("failed", "save")]
    ]


@pytest.fixture
def files(tmp_path):
    with http_server(tmp_path) as files:
        yield files


def test_adapters_are_added_replaced_and_removed_while_it_serves(server, tiny_model, other_model, tmp_path, files):
    size, admin = SMOL_VOCABULARY + 1, server.admin
    plain = write_adapter(tmp_path / "plain", tiny_model)
    grown = write_adapter(tmp_path / "grown", tiny_model, 2, size, modules_to_save=["embed_tokens", "lm_head"])
    (grown / "added_tokens.json").write_text(json.dumps({"<pirate>": size - 1}))
    oracles = {plain: PeftOracle(tiny_model, plain), grown: PeftOracle(tiny_model, grown, size)}

    def complete(name, prompt=PROMPTS[0], **asked):
        asked = {"max_tokens": 1, "logprobs": 0, "temperature": 0, "extra_body": {"ignore_eos": True}} | asked
        return server.client.completions.create(model=name, prompt=prompt, **asked)

    def check(name, folder, prompt=PROMPTS[0], tokens=PROMPTS[0]):
        scored = complete(name, prompt, max_tokens=0, echo=True).choices[0].logprobs.token_logprobs
        assert scored[1:] == pytest.approx(oracles[folder].logprobs(tokens), abs=2e-3)

    def cached(name):
        return complete(name).usage.prompt_tokens_details.cached_tokens

    def names():
        return [model.id for model in server.client.models.list()][1:]

    bare, expected = weight_bytes(server), fresh_answers(tiny_model)
    with Traffic(server) as traffic:
        admin.add_adapter("org/a", plain)
        done = shardline("admin", "add-adapter", "b", f"{files.url}/grown", "--url", server.url, env=server.env)
        assert done.returncode == 0, done.stderr
        assert names() == [each["name"] for each in server.status()["adapters"]] == ["org/a", "b"]
        assert [cached("org/a"), cached("org/a")] == [0, 48]
        check("org/a", plain)
        check("b", grown, " the<pirate> the", [260, size - 1, 260])
        with pytest.raises(openai.BadRequestError, match="the model's ids are 0 to 49151"):
            complete("org/a", [size - 1])

        whole = complete("org/a", max_tokens=900).choices[0].text
        stream = complete("org/a", max_tokens=900, stream=True)
        replacing = admin.add_adapter("org/a", grown, wait=False)
        assert "".join(chunk.choices[0].text for chunk in stream) == whole
        admin.wait(replacing.id)
        admin.flush_cache(), cached("org/a")
        check("org/a", grown)
        admin.add_adapter("org/a", plain)
        assert cached("org/a") == 0
    assert all(logprobs == expected[key][index] for key, each in traffic.answers.items() for index, logprobs in each)

    with pytest.raises(OperationError, match=r"adapter 'org/a' cannot be kept.*another model"):
        admin.load(other_model)
    with pytest.raises(OperationError, match="names the model itself"):
        admin.add_adapter("ensemble", plain)
    admin.reshard(2)
    check("b", grown)
    shutil.rmtree(grown)
    server.ranks()[1].kill()
    wait_until(lambda: server.status()["replicas"][0]["unusable_adapters"])
    check("org/a", plain)
    with pytest.raises(openai.InternalServerError, match=r"its adapter is not loaded.*is missing"):
        complete("b")
    with pytest.raises(OperationError, match="r1 could not load an adapter"):
        admin.scale(2)

    admin.remove_adapter("b"), admin.remove_adapter("org/a"), admin.reshard(1)
    assert (names(), weight_bytes(server)) == ([], bare)
    with pytest.raises(openai.NotFoundError):
        complete("org/a")
    with pytest.raises(OperationError, match="There is no adapter 'b'"):
        admin.remove_adapter("b")


def test_a_gguf_file_is_loaded_resharded_and_saved_but_not_quantized(server, tiny_model, tmp_path):
    source = write_servable_model(tmp_path / "source", hidden_size=96, intermediate_size=160, head_dim=16)
    write_gguf(source, file := tmp_path / "model.gguf", lambda name: "Q4_0" if "q_proj" in name else "Q8_0")
    server.admin.load(file)
    with pytest.raises(OperationError, match="already quantized to gguf-Q8_0"):
        server.admin.quantize("int4-32")
    server.admin.reshard(2)
    expected = ask(server)[1]
    server.admin.save(tmp_path / "save")
    server.admin.load(tmp_path / "save")
    assert (server.status()["quantize"], ask(server)[1]) == ("gguf-Q8_0", expected)
    chat = [{"role": "user", "content": "Hi"}]
    assert (
        server.client.chat.completions.create(model=str(tiny_model), messages=chat, max_tokens=1).usage.prompt_tokens
        == 31
    )
    server.admin.load(tiny_model)
    assert server.status()["quantize"] == "none"
