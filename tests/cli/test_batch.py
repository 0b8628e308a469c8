"""`shardline batch`: in process on a tiny model, and with --url against a scripted server."""

import asyncio
import json
import os
import signal
import threading
from itertools import groupby
from pathlib import Path
from random import Random

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from serving import SHARDLINE, shardline, start, wait_until
from shardline.batch import run as run_module
from shardline.batch.command import batch
from shardline.batch.output import open_output
from shardline_core.errors import SetupError
from stores import http_server, use_s3
from tiny import write_servable_model

COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def line(custom_id, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def written(path, lines):
    path.write_text("".join(f"{each}\n" for each in lines))
    return path


def results(path):
    return [json.loads(each) for each in path.read_text().splitlines()]


def texts(path):
    """Each answer's text by its custom_id, none of which may come twice."""
    found = [(x["custom_id"], x["response"]["body"]["choices"][0]["text"]) for x in results(path) if not x["error"]]
    assert len(dict(found)) == len(found)
    return dict(found)


def errors(path):
    return {each["error"]["line"]: each["error"]["code"] for each in results(path) if each["error"]}


def run(*arguments, **options):
    CliRunner().invoke(batch, list(map(str, arguments)), catch_exceptions=False, standalone_mode=False, **options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_servable_model(tmp_path_factory.mktemp("model"))


class Echo:
    """A server that answers each prompt with itself, after the refusals in `script`."""

    def __init__(self):
        self.bodies, self.script = [], []
        app = web.Application(client_max_size=1 << 24)
        app.add_routes([web.get("/v1/models", self.models), web.post(COMPLETIONS, self.complete)])
        self.server = TestServer(app, host="127.0.0.1")

    async def models(self, request):
        return web.json_response({}, status=401 if request.headers.get("Authorization") == "Bearer wrong" else 200)

    async def complete(self, request):
        if self.script and (status := self.script.pop(0)) != 200:
            if not status:
                request.transport.abort()
            return web.Response(text="<html>\nA proxy's page</html>", status=status or 200)
        self.bodies.append(body := await request.json())
        reply = {"model": "echo", "choices": [{"text": body["prompt"]}]}
        return web.Response(text=json.dumps(reply, indent=2, ensure_ascii=False))


@pytest.fixture
def echo():
    loop, server = asyncio.new_event_loop(), Echo()
    loop.run_until_complete(server.server.start_server())
    (thread := threading.Thread(target=loop.run_forever)).start()
    server.flags = "--url", str(server.server.make_url("/v1"))
    yield server
    asyncio.run_coroutine_threadsafe(server.server.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def files(tmp_path):
    return written(tmp_path / "in.jsonl", [line(n, prompt=n) for n in "abcde"]), tmp_path / "new" / "out.jsonl"


def test_three_kills_change_no_result(model, tmp_path):
    lines = [line(f"r{n}", prompt=f"Say {n % 7}", max_tokens=12, ignore_eos=True) for n in range(160)]  # with no seeds
    source, whole, killed = written(tmp_path / "in.jsonl", [*lines, "{"]), tmp_path / "whole", tmp_path / "killed"
    flags = ["--model", str(model), "--threads", "1", "--max-running", "4"]
    run(source, whole, *flags, "--max-running", 64)
    for count, number in (10, signal.SIGKILL), (40, signal.SIGINT), (70, signal.SIGKILL):
        with Path(os.devnull).open("r+") as null:
            process = start([SHARDLINE, "batch", str(source), str(killed), *flags], os.environ, tmp_path, *[null] * 3)
        wait_until(lambda count=count: killed.exists() and killed.read_bytes().count(b"\n") >= count)
        process.send_signal(number)
        process.wait(60)
    done = shardline("batch", source, killed, *flags)
    assert done.returncode == 0 and "already has" in done.stderr and "161 of 161 lines (1 failed)" in done.stderr
    assert texts(killed) == texts(whole) and len(set(texts(whole).values())) == 160
    assert (len(results(killed)), errors(killed)) == (161, {161: "invalid_json"})
    with pytest.raises(SetupError, match="has answers of the model"):
        run(source, killed, "--model", "another/model")


def test_in_process_it_has_the_servers_routes_and_errors_and_finds_shared_prefixes(model, tmp_path):
    documents = [list(range(1000 * n, 1000 * n + 160)) for n in range(1, 7)]
    lines = [line(f"d{n}", prompt=[*documents[n % 6], n], max_tokens=1) for n in range(60)]
    lines += [
        line("chat", "/v1/chat/completions", messages=HELLO, max_tokens=5, temperature=0, model="tiny"),
        line("response", "/v1/responses", input="Hello", max_output_tokens=5, temperature=0),
        line("choice", prompt="Hello", structured_outputs={"choice": ["yes", "no"]}),
        line("long", prompt=[5] * 9999),
        line("other", prompt="Hello", model="another"),
        line("vector", "/v1/embeddings", input="Hello"),
    ]
    flags = "--model", model, "--served-model-name", "tiny", "--kv-cache-tokens", 400, "--max-model-len", 256
    run(written(tmp_path / "in", lines), out := tmp_path / "out", *flags, "--threads", 1, "--state-dir", tmp_path / "s")
    assert errors(out) == {64: "context_length_exceeded", 65: "model_not_found", 66: "model_not_supported"}
    bodies = {each["custom_id"]: each["response"]["body"] for each in results(out)}
    assert bodies["chat"]["choices"][0]["message"]["content"] == bodies["response"]["output"][0]["content"][0]["text"]
    assert bodies["choice"]["choices"][0]["text"] in ("yes", "no")
    assert sum(bodies[f"d{n}"]["usage"]["prompt_tokens_details"]["cached_tokens"] for n in range(60)) == 54 * 160
    assert not (tmp_path / "s").exists()

    source = written(tmp_path / "in", [line("vectors", "/v1/embeddings", input=["Hello", "there"])])
    run(source, out := tmp_path / "vectors", "--model", model, "--task", "embed", "--threads", 1)
    assert [each["index"] for each in results(out)[0]["response"]["body"]["data"]] == [0, 1]


def test_in_process_it_writes_to_the_kv_store(model, tmp_path):
    source = written(tmp_path / "in", [line("a", prompt=list(range(100, 901)), max_tokens=1)])
    run(source, tmp_path / "out", "--model", model, "--threads", 1, "--kv-store", tmp_path / "kv")
    assert sum(each.stat().st_size for each in (tmp_path / "kv").rglob("*") if each.is_file()) > 800 * 2 * 72 * 2 * 4


def test_each_bad_line_gets_an_error_with_its_number(echo, tmp_path):
    good = json.loads(line("a", prompt="a"))
    bad = {
        b'{"custom_id": "cut", "bo': "invalid_json",
        b'["a list"]': "invalid_json",
        b'{"custom_id": "caf\xe9"}': "invalid_json",
        rb'{"custom_id": "half", "body": {"prompt": "\ud83d"}}': "invalid_json",
        rb'{"custom_id": "\ud83d"}': "invalid_json",
        b"[" * 100_000: "invalid_json",
        json.dumps(good).encode(): "duplicate_custom_id",
        json.dumps(good | {"custom_id": None}).encode(): "missing_required_parameter",
        json.dumps(good | {"custom_id": ["b"]}).encode(): "invalid_value",
        json.dumps(good | {"custom_id": "c", "method": "GET"}).encode(): "invalid_value",
        json.dumps(good | {"custom_id": "d", "url": "/admin/sleep"}).encode(): "invalid_url",
        json.dumps(good | {"custom_id": "e", "body": "text"}).encode(): "invalid_value",
        line("f", prompt="f", stream=True).encode(): "unsupported_parameter",
    }
    (source := tmp_path / "in").write_bytes(
        b"\n".join([json.dumps(good).encode(), b"", *bad, line(7, prompt="z").encode()])
    )
    for _ in range(2):
        run(source, out := tmp_path / "out", *echo.flags)
        assert (errors(out), texts(out)) == (dict(enumerate(bad.values(), 3)), {"a": "a", 7: "z"})
        assert len(results(out)) == len(bad) + 2 and len(echo.bodies) == 2
    assert list(errors(out)) == sorted(errors(out))
    assert [each["custom_id"] for each in results(out)[:5]] == [None, None, None, "half", None]


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", "\r")])
def test_files_read_alike_however_they_were_saved(echo, tmp_path, encoding, ending):
    loud = json.dumps({"Custom_ID": "b", "Method": "post", "URL": "/V1/Completions/", "Body": {"prompt": "b"}})
    data = ending.join([line("a", prompt="caf\xe9\u2028\x85"), loud]).encode(encoding)
    run("-", out := tmp_path / "out", *echo.flags, input=data)
    assert texts(out) == {"a": "caf\xe9\u2028\x85", "b": "b"}


def test_a_window_is_sorted_by_prefix_and_the_next_goes_back(echo, tmp_path):
    random = Random(0)
    source = written(tmp_path / "in", [line(n, prompt=f"{random.choice('abc')} {n}") for n in range(60)])
    run(source, tmp_path / "out", *echo.flags, "--window", 30, "--concurrency", 1, "--model", "named")
    assert "".join(key for key, _ in groupby(each["prompt"][0] for each in echo.bodies)) == "abcba"
    assert {each["model"] for each in echo.bodies} == {"named"}


def test_an_output_that_is_cut_at_any_byte_is_finished(echo, files):
    source, out = files
    run(source, out, *echo.flags)
    whole, seeds = out.read_bytes(), {each["prompt"]: each["seed"] for each in echo.bodies}
    for size in [*range(0, 40, 7), *range(len(whole) // 5 - 2, len(whole) // 5 + 3), len(whole) - 1, len(whole)]:
        out.write_bytes(whole[:size])
        echo.bodies.clear()
        run(source, out, *echo.flags)
        assert sorted(out.read_bytes().splitlines()) == sorted(whole.splitlines())
        assert len(echo.bodies) == 5 - whole[:size].count(b"\n")
        assert all(each["seed"] == seeds[each["prompt"]] for each in echo.bodies)


def test_mended_and_added_lines_run_and_errors_can_be_retried(echo, files):
    source, out = files
    lines, echo.script = source.read_text().splitlines(), [200, 500]
    run(written(source, ["{", *lines]), out, *echo.flags, "--concurrency", 1)
    assert errors(out) == {1: "invalid_json", 3: "request_failed"}
    run(written(source, [line("y", prompt="y"), line("z", prompt="z"), *lines]), out, *echo.flags)
    assert (list(errors(out)), len(echo.bodies)) == ([3], 6)
    run(source, out, *echo.flags, "--retry-errors")
    assert (texts(out), len(results(out)), len(echo.bodies)) == ({n: n for n in "abcdeyz"}, 7, 7)


def test_nothing_that_is_not_this_jobs_is_overwritten(echo, files, tmp_path):
    source, out = files
    run(source, out, *echo.flags)
    (notes := tmp_path / "notes").write_text("my notes, with no line break")
    other = written(tmp_path / "other", [line(n, prompt="changed") for n in "abcde"])
    for given, target, match in (
        (source, source, "no result"),
        (source, notes, "no result"),
        (other, out, "has changed"),
    ):
        before = target.read_bytes()
        with pytest.raises(SetupError, match=match):
            run(given, target, *echo.flags)
        assert target.read_bytes() == before
    running = open_output(str(out))
    with pytest.raises(SetupError, match="Another run"):
        run(source, out, *echo.flags)
    running.close()


def test_a_server_that_is_full_or_away_costs_no_line(echo, files):
    source, out = files
    with pytest.raises(SetupError, match="needs another --api-key"):
        run(source, out, *echo.flags, "--api-key", "wrong")
    echo.script = [200, 503, 503]
    with pytest.raises(SetupError, match="has taken no line"):
        run(source, out, *echo.flags, "--retry-seconds", 0, "--concurrency", 1)
    assert len(results(out)) == 1
    echo.script = [429, 0, 502, 503]
    run(source, out, *echo.flags)
    assert (texts(out), len(results(out))) == ({n: n for n in "abcde"}, 5)


def test_a_run_that_is_told_to_stop_uploads_its_results_so_far(echo, files, tmp_path, monkeypatch):
    s3, echo.script = use_s3(monkeypatch), [200, 200, *[503] * 9999]
    command = ["batch", str(files[0]), f"s3://{s3.bucket}/stopped", *echo.flags, "--concurrency", "1"]
    with Path(os.devnull).open("r+") as null:
        process = start([SHARDLINE, *command], os.environ, tmp_path, *[null] * 3)
    wait_until(lambda: len(echo.script) < 9999)
    process.terminate()
    assert process.wait(60) == 1
    echo.script = []
    run(*command[1:])
    assert [each["prompt"] for each in echo.bodies] == [*"abcde"]


def test_files_may_be_on_a_web_server_and_in_s3(echo, files, tmp_path, monkeypatch):
    s3, (source, out), stop = use_s3(monkeypatch), files, ("--retry-seconds", 0, "--concurrency", 1)
    target = f"s3://{s3.bucket}/batch/out.jsonl"
    monkeypatch.setattr(run_module, "CHECKPOINT_SECONDS", 0.01)
    with http_server(tmp_path) as web_server:
        echo.script = [200, 500, 503, 503]
        with pytest.raises(SetupError, match="has taken no line"):
            run(f"{web_server.url}/{source.name}", target, *echo.flags, *stop)
    assert all(".parts/" in each for each in s3.keys("batch"))
    s3.client.put_object(Bucket=s3.bucket, Key="batch/in.jsonl", Body=source.read_bytes())
    for flags in [], ["--retry-errors"]:
        run(f"s3://{s3.bucket}/batch/in.jsonl", target, *echo.flags, *flags)
    assert len(s3.keys("batch")) == 2 and len(echo.bodies) == 5
    (out := tmp_path / "out").write_bytes(s3.client.get_object(Bucket=s3.bucket, Key="batch/out.jsonl")["Body"].read())
    assert (texts(out), len(results(out))) == ({n: n for n in "abcde"}, 5)
