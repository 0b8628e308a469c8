"""What /metrics counts and what the log says of each request, in front of scripted replicas."""

import asyncio
import io
import json
import logging
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc.aio import InferenceServerClient

from programs import installed
from rig import OPTIONS, ScriptedReplica, answer, ask, join, open_stream, status, status_of
from shardline_core.messages import CacheStats, Output, TierStats
from shardline_router.fleet import link, request_state
from shardline_router.logs import JsonLines, TextLines
from shardline_router.metrics import meters, trace
from tensors import tensors

THE, CAT = 260, 2644
KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}


async def exposition(rig):
    async with rig.http.get("/metrics", headers=KEY) as response:
        return await response.text()


async def scrape(rig):
    """{(name, *label values): value}, once the router has read what the replicas sent."""
    await status(rig)
    return {
        (sample.name.removeprefix("shardline_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(await exposition(rig))
        for sample in family.samples
    }


async def until_open(rig, count):
    while (await status(rig))["open_requests"] != count:
        pass


@pytest.fixture
def log(caplog):
    """The router's log in both forms."""
    caplog.set_level(logging.INFO, "shardline_router")
    text, objects = handlers = [logging.StreamHandler(io.StringIO()) for _ in range(2)]
    text.setFormatter(TextLines())
    objects.setFormatter(JsonLines())
    logging.getLogger("shardline_router").handlers += handlers
    yield SimpleNamespace(
        text=text.stream.getvalue, lines=lambda: list(map(json.loads, objects.stream.getvalue().splitlines()))
    )
    del logging.getLogger("shardline_router").handlers[-2:]


def test_promtool_accepts_the_metrics_and_the_docs_list_each(run):
    async def scenario(rig):
        assert await status_of(rig, "/metrics") == 401
        text = await exposition(rig)
        checked = subprocess.run([promtool, "check", "metrics"], input=text, text=True, capture_output=True)  # noqa: ASYNC221
        assert checked.returncode == 0, checked.stderr
        assert set(re.findall(r"# TYPE (shardline_\w+)", text)) == set(re.findall(r"(?m)^\| `(shardline_\w+)`", docs))

    promtool = installed("promtool", package="prometheus")
    docs = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    run(scenario, served_model_name=('a "model"\nover\\lines',))


def test_times_are_measured_from_arrival_and_a_queue_ends_where_the_first_step_begins(run, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=100.0)
    for module in (request_state, link, meters, trace):
        monkeypatch.setattr(module, "time", clock)

    async def scenario(rig):
        async def step(now, *outputs):
            clock.now = now
            rig.replica.send(*outputs)
            await status(rig)

        clock.now = 200
        replies = [ask(rig), ask(rig)]
        first, second = await rig.replica.take(2)
        await step(202, Output(first.id, cached_tokens=0))  # the replica was idle, and this is half of a prefill
        await step(203, Output(first.id, [THE]))
        await step(203.25, Output(first.id, [CAT], finish="length"))
        await until_open(rig, 1)
        await step(207, Output(second.id, [THE], cached_tokens=0, finish="length"))
        await asyncio.gather(*replies)
        await until_open(rig, 0)
        found = await scrape(rig)
        for name, count, total in [
            ("queue_wait", 2, 0 + 3.25),
            ("time_to_first_token", 2, 3 + 7),
            ("time_per_token", 1, 0.25),
            ("request_duration", 2, 3.25 + 7),
        ]:
            assert (found[f"{name}_seconds_count", "r0"], found[f"{name}_seconds_sum", "r0"]) == (count, total), name
        assert [found["time_per_token_seconds_bucket", bound, "r0"] for bound in ("0.15", "0.25", "+Inf")] == [0, 1, 1]

    run(scenario)


def test_tokens_are_counted_as_in_usage_and_load_is_as_reported(run):
    async def scenario(rig):
        pending = asyncio.create_task(rig.client.completions.create(model="org/model", prompt=[THE] * 40, n=2))
        submits = await rig.replica.take(2)
        outputs = [Output(each.id, [THE, CAT], cached_tokens=32, finish="length") for each in submits]
        rig.replica.send(*outputs, running=2, waiting=1, kv_use=0.25)
        usage, found = (await pending).usage, await scrape(rig)
        counted = [found[f"{name}_tokens_total", "r0"] for name in ("prompt", "cached", "generated")]
        assert counted == [usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens]
        assert (counted, found["time_to_first_token_seconds_count", "r0"]) == ([40, 32, 4], 1)
        gauges = ("running_sequences", "waiting_sequences", "kv_cache_usage_ratio", "replica_up")
        assert [found[name, "r0"] for name in gauges] == [2, 1, 0.25, 1]

        for preemptions in (2, 5, 0, 1):  # the replica's own count begins again with new weights
            rig.replica.send(preemptions=preemptions)
        assert (await scrape(rig))["preemptions_total", "r0"] == 6

    run(scenario)


def test_tritons_requests_are_counted_and_logged_over_http_and_grpc(run, log):
    def headers(request_id):
        return {"authorization": KEY["Authorization"], "x-request-id": request_id}

    async def scenario(rig):
        async def messages():
            yield {"model_name": "ensemble", "inputs": inputs}

        async def ask_all():
            await rig.http.post("/v2/models/ensemble/generate", json={"text_input": "Hello"}, headers=headers("a"))
            async with InferenceServerClient(rig.grpc_address) as triton:
                await triton.infer("ensemble", inputs, headers=headers("b"))
                assert [error async for _, error in triton.stream_infer(messages(), headers=headers("c"))] == [None]

        inputs, asking = tensors(text_input="Hello"), asyncio.create_task(ask_all())
        for _ in range(3):
            await answer(rig, THE, CAT)
        await asking
        await until_open(rig, 0)
        found = await scrape(rig)
        assert (found["generated_tokens_total", "r0"], found["request_duration_seconds_count", "r0"]) == (6, 3)

    run(scenario, grpc=True)
    assert [(line["request_id"], line["route"], line["status"]) for line in log.lines() if "route" in line] == [
        ("a", "/v2/models/{name}/generate", 200),
        ("b", "grpc/ModelInfer", 200),
        ("c", "grpc/ModelStreamInfer", 200),
    ]


def test_a_failover_is_counted_and_logged_under_the_requests_id(run, log):
    async def scenario(rig):
        stream, _ = await open_stream(rig, extra_headers={"X-Request-Id": "order-17"})
        assert stream.response.headers["X-Request-Id"] == "order-17"
        other = await join(rig)
        rig.publish(rig.replica.state("failed"), other.state())
        other.send(Output((await other.commands.get()).id, [CAT, CAT], cached_tokens=16, finish="length"))
        assert [chunk.choices[0].text async for chunk in stream] == [" cat cat"]
        await until_open(rig, 0)
        found = await scrape(rig)
        for name, values in [
            ("failovers_total", [1, 0]),
            ("replica_up", [0, 1]),
            ("prompt_tokens_total", [1, 0]),
            ("cached_tokens_total", [0, 0]),
            ("generated_tokens_total", [1, 2]),
        ]:
            assert [found[name, "r0"], found[name, "r1"]] == values, name

        rig.publish(other.state())
        found = await scrape(rig)
        assert (found["generated_tokens_total", "r0"], ("replica_up", "r0") in found) == (1, False)

    run(scenario)
    moved, ended = (line for line in log.lines() if line.get("request_id") == "order-17")
    assert (moved["level"], moved["message"]) == ("warning", "Failing over from replica r0 after 1 token(s)")
    expected = {"route": "/v1/completions", "status": 200, "replica": "r1", "completion_tokens": 3, "failovers": 1}
    assert expected.items() <= ended.items()
    assert re.search(r"(?m)^\d\d:\d\d:\d\d \[order-17\] /v1/completions 200 in .* on r1: 1 tokens in", log.text())


def test_refusals_failures_and_clients_that_leave_are_told_apart(run, log):
    async def scenario(rig):
        (left, _), (broken, submit), (_kept, _) = [await open_stream(rig) for _ in range(3)]
        with pytest.raises(openai.RateLimitError) as refusal:
            await ask(rig)
        rig.replica.send(Output(submit.id, finish="error", error="no"))
        with pytest.raises(openai.APIError):
            await anext(broken)
        await left.close()
        while ("requests_total", "/v1/completions", "499") not in (found := await scrape(rig)):
            pass
        assert {key[2]: count for key, count in found.items() if key[0] == "requests_total"} == {
            "429": 1, "499": 1, "500": 1
        }  # fmt: skip
        assert (found["refusals_total", "overloaded"], found["failures_total", "r0"]) == (1, 1)
        [line] = (line for line in log.lines() if line["request_id"] == refusal.value.request_id)
        assert (line["status"], line["code"]) == (429, "overloaded")

        rig.publish(rig.replica.state("asleep"), asleep=True)
        assert await status_of(rig, "/health") == 503  # a probe is no refusal
        with pytest.raises(openai.InternalServerError):
            await ask(rig)
        found = await scrape(rig)
        assert (found["refusals_total", "asleep"], found["asleep",]) == (1, 1)

    run(scenario)


def test_a_clients_text_reaches_no_label_and_no_line_of_the_log(run, log):
    async def scenario(rig):
        for given in ("", "private words", "private\tx", "private" * 19, "privaté", 'private"}', "%(private)s"):
            async with rig.http.get("/v1/private?private", headers=KEY | {"X-Request-Id": given}) as response:
                assert re.fullmatch(r"req-[0-9a-f]{16}", response.headers["X-Request-Id"])
        await status_of(rig, "/v1/models/private", OPTIONS.api_key)
        await status_of(rig, "/v1/models", "private")
        for body in ({"prompt": "private", "temperature": "private"}, {"prompt": "private", "max_token": "private"}):
            async with rig.http.post("/v1/completions", json=body, headers=KEY) as response:
                assert response.status == 400
        assert "private" not in await exposition(rig)
        assert (await scrape(rig))["requests_total", "other", "404"] == 7

    run(scenario)
    assert len({line["request_id"] for line in log.lines()}) == len(log.lines()) == 11
    assert not re.search("private|secret", log.text() + str(log.lines()))


def test_an_unexpected_error_and_an_operation_are_logged_under_their_requests_ids(run, log):
    async def scenario(rig):
        rig.controller.outcomes.put_nowait(RuntimeError("two\nlines"))
        headers = {"Authorization": f"Bearer {OPTIONS.admin_key}", "X-Request-Id": "deploy/42"}
        async with rig.http.post("/admin/sleep?wait=true", headers=headers) as response:
            assert (response.status, response.headers["X-Request-Id"]) == (500, "deploy/42")

    run(scenario)
    assert [line["request_id"] for line in log.lines()] == ["deploy/42"] * 4
    assert log.lines()[1]["exception"].endswith("RuntimeError: two\nlines")


FLOOD = """
import logging, warnings
from shardline_router.logs import configure_logs, log_last_error
configure_logs("json", "failed")
logging.getLogger("shardline_router.requests").info("left out")
warnings.warn("a library's")
for number in range(5000):
    logging.getLogger("shardline").info("line %d", number)
print("done", flush=True)
input()
log_last_error("the end")
"""


def test_a_log_that_nobody_reads_stops_nothing_and_says_what_it_dropped():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FLOOD], **pipes) as process:
        assert process.stdout.readline() == b"done\n"
        early = process.stderr.raw.read(1 << 20)
        warning, *kept, notice, last = map(json.loads, (early + process.communicate(b"\n")[1]).splitlines())
    assert "a library's" in warning["message"]
    assert notice["message"].startswith(f"{5000 - len(kept)} line(s) were dropped")
    assert (last["level"], last["message"]) == ("critical", "the end")


def test_a_tiers_counts_add_up_across_restarts_and_its_gauges_are_the_latest(run):
    async def scenario(rig):
        def stats(tokens, **faults):
            return CacheStats(
                {"store": TierStats(used_bytes=tokens, capacity_bytes=99, read_tokens=tokens, faults=faults)}
            )

        rig.replica.report(cache=stats(16))
        rig.replica.report(cache=stats(48, damaged=2))
        await status(rig)
        restarted = await ScriptedReplica("r0").listen()
        rig.publish(restarted.state())
        while not hasattr(restarted, "writer"):
            await status(rig)
        restarted.report(cache=stats(64, damaged=3))
        seen = await scrape(rig)
        assert (seen["kv_tier_read_tokens_total", "r0", "store"], seen["kv_tier_used_bytes", "r0", "store"]) == (
            112,
            64,
        )
        assert [seen["kv_tier_faults_total", kind, "r0", "store"] for kind in ("damaged", "full")] == [5, 0]
        assert (await status(rig))["replicas"][0]["kv_tiers"]["store"]["faults"] == {"damaged": 3}

    run(scenario)
