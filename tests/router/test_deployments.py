"""One router in front of several models, each with scripted replicas and a scripted controller of its own."""

import asyncio
import json
import logging
from itertools import islice

import openai
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc.aio import InferenceServerClient

from rig import OPTIONS, answer, open_stream, status, status_of
from shardline_core.admin.commands import AddModel, RemoveModel
from shardline_core.messages import Output
from shardline_core.served import Pooling
from shardline_router import frontend
from shardline_router.fleet import fleet
from shardline_router.logs import JsonLines, TextLines
from tensors import tensors

THE = 260
KEY = {"Authorization": f"Bearer {OPTIONS.api_key}"}
ADMIN = {"Authorization": f"Bearer {OPTIONS.admin_key}"}
TURNS = [{"role": "user", "content": "Hello"}]
GENERATING = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": TURNS},
    "/v1/responses": {"input": "Hello", "store": False},
    "/v1/messages": {"messages": TURNS, "max_tokens": 4},
}
COUNTING = {
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [THE]},
    "/v1/messages/count_tokens": {"messages": TURNS},
    "/v1/responses/input_tokens": {"input": "Hello"},
}


async def call(rig, path, body=None, method="POST"):
    async with rig.http.request(method, path, json=body, headers=ADMIN if "/admin" in path else KEY) as response:
        return response.status, await response.json()


def ask(rig, model, prompt="Hello"):
    return asyncio.create_task(rig.client.completions.create(model=model, prompt=prompt))


async def until(rig, model, field, value):
    while (await call(rig, f"/admin/status?model={model}", method="GET"))[1][field] != value:
        pass


async def announce(model, **flags):
    """Has a model's controller publish these flags, and returns the router's report."""
    vars(model.controller.publisher).update(flags)
    return await model.controller.publisher.sync()


async def reported(rig, model, **counts):
    while not any(
        name == model and all(getattr(demand, field) == count for field, count in counts.items())
        for name, demand in (await rig.controller.demands.get()).items()
    ):
        pass


def test_every_protocol_picks_its_model_by_name_and_the_first_without_one(run):
    async def scenario(rig):
        other = await rig.add_model("b", served_model_name=("b", "bee"), override_generation_config={"top_k": 7})
        for path, body in GENERATING.items():
            for name, model, replied in [("bee", other, "bee"), ("b", other, "b"), (None, rig, "org/model")]:
                pending = asyncio.create_task(call(rig, path, body | {"model": name}))
                assert ((await answer(model, THE)).sampling.top_k == 7) == (model is other)
                assert (await pending)[1]["model"] == replied
        async with InferenceServerClient(rig.grpc_address) as triton:
            headers = {"authorization": KEY["Authorization"]}
            for name, model in ("bee", other), ("ensemble", rig):
                over_http = call(rig, f"/v2/models/{name}/generate", {"text_input": "Hello"})
                over_grpc = triton.infer(name, tensors(text_input="Hello"), headers=headers)
                await asyncio.gather(over_http, over_grpc, answer(model, THE), answer(model, THE))
        assert rig.replica.commands.empty() and other.replica.commands.empty()

    run(scenario, grpc=True)


def test_an_unknown_name_is_a_404_that_lists_the_models(run):
    async def scenario(rig):
        await rig.add_model("b", on_demand=True)
        asked = [call(rig, path, body | {"model": "c"}) for path, body in (GENERATING | COUNTING).items()]
        asked += [call(rig, "/v2/models/c/generate", {"text_input": "Hello"})]
        asked += [call(rig, path, method="GET") for path in ("/v1/models/c", "/admin/status?model=c")]
        for code, body in await asyncio.gather(*asked):
            assert code == 404 and "'c' does not exist. This server has 'org/model', 'b'." in json.dumps(body)

    run(scenario)


def test_each_model_has_its_own_tokenizer_adapters_and_task(run, served, sentencepiece):
    async def scenario(rig):
        model = served(tokenizer=sentencepiece, vocab_size=300)
        other = await rig.add_model("b", replace(model, adapters={"tuned": replace(model, adapter="hash")}))
        await rig.add_model("e", served(pooling=Pooling(task="embed", dimensions=4)), on_demand=True)
        counts = [(await call(rig, "/tokenize", {"prompt": "Hello", "model": name}))[1]["count"] for name in "be"]
        assert counts == [7, 1]
        pending = ask(rig, "tuned")
        assert (await answer(other, THE)).adapter == "hash" and (await pending).model == "tuned"
        listed = [(each.id, each.parent, each.task, each.status) async for each in rig.client.models.list()]
        assert listed == [
            ("org/model", None, "generate", "serving"),
            ("b", None, "generate", "serving"),
            ("tuned", "b", "generate", "serving"),
            ("e", None, "embed", "idle"),
        ]
        assert rig.router.deployments.find(None, "embed").name == "e"
        assert [await status_of(rig, f"/v2/models/{name}/config", OPTIONS.api_key) for name in "be"] == [200, 400]
        await call(rig, "/admin/adapters/tuned", method="DELETE")
        assert (await rig.controller.commands.get()).model == "b"

    run(scenario)


def test_a_model_that_is_full_or_broken_leaves_the_others_serving(run, monkeypatch):
    async def scenario(rig):
        other = await rig.add_model("b")
        streams = [await open_stream(rig) for _ in range(3)]
        for broken in False, True:
            waiting = [ask(rig, "org/model") for _ in range(20)]
            for refused in islice(asyncio.as_completed(waiting), 17):
                with pytest.raises(openai.RateLimitError):
                    await refused
            pending = ask(rig, "b")
            await answer(other, THE)
            assert (await pending).choices[0].text == " the"
            assert [await status_of(rig, f"/health{query}") for query in ("", "?model=b")] == [200, 200]
            assert await status_of(rig, "/health?model=org/model") == (503 if broken else 200)
            rig.publish(replace(rig.replica.state("failed"), error="It crashed."))
            for each in waiting:
                each.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)
            await until(rig, "org/model", "open_requests", len(streams))

        models = (await call(rig, "/admin/models", method="GET"))[1]["models"]
        assert [(each["status"], each["error"]) for each in models] == [("failed", "It crashed."), ("serving", None)]
        states = {each["name"]: each["state"] for each in (await call(rig, "/v2/repository/index"))[1]}
        assert (states["org/model"], states["ensemble"], states["b"]) == ("UNAVAILABLE", "UNAVAILABLE", "READY")
        other.publish(other.replica.state("asleep"), asleep=True)
        for query, expected in [("", "no_replica"), ("?model=b", "asleep"), ("?model=c", "model_not_found")]:
            _, body = await call(rig, f"/health{query}", method="GET")
            assert body["error"]["code"] == expected and "org/model" not in json.dumps(body)  # it needs no key

    monkeypatch.setattr(frontend, "SPARE_REQUESTS", 100)
    run(scenario)


def test_the_bodies_that_wait_for_one_model_leave_room_for_the_others(run, monkeypatch):
    async def scenario(rig):
        await rig.add_model("b", on_demand=True)
        large = {"prompt": "Hello", "user": " " * 100_000}
        waiting = asyncio.create_task(call(rig, "/v1/completions", large | {"model": "b"}))
        await until(rig, "b", "waiting_requests", 1)
        assert (await call(rig, "/v1/completions", large | {"model": "b"}))[0] == 429
        assert (await asyncio.gather(call(rig, "/v1/completions", large), answer(rig, THE)))[0][0] == 200
        waiting.cancel()

    monkeypatch.setattr(frontend, "MAX_HELD_BODY_BYTES", 300_000)
    run(scenario)


def test_a_request_asks_for_an_idle_model_and_waits_for_it_in_a_bounded_queue(run):
    async def scenario(rig):
        idle = await rig.add_model("b", on_demand=True, failover_seconds=0)
        assert await status_of(rig, "/health?model=b") == 200
        with pytest.raises(openai.BadRequestError):  # it is refused without waiting for a replica
            await ask(rig, "b", [THE] * 300)
        waiting = [ask(rig, "b") for _ in range(3)]
        await reported(rig, "b", open=0, waiting=3)
        with pytest.raises(openai.RateLimitError, match="3 requests wait"):
            await ask(rig, "b")
        await until(rig, "b", "status", "starting")
        idle.publish(idle.replica.state())
        await reported(rig, "b", open=3, waiting=0)
        await asyncio.gather(*waiting, *(answer(idle, THE) for _ in waiting))
        await reported(rig, "b", open=0, waiting=0, total=5)

    run(scenario)


def test_a_held_model_finishes_its_open_requests_and_keeps_new_ones_waiting(run):
    async def scenario(rig):
        model = await rig.add_model("b", on_demand=True)
        model.publish(model.replica.state())
        early = ask(rig, "b")
        submit = await model.replica.commands.get()
        await announce(model, held=True)
        late = ask(rig, "b")
        await reported(rig, "b", open=1, waiting=1)
        model.replica.send(Output(submit.id, [THE], cached_tokens=0, finish="length"))
        await early
        assert model.replica.commands.empty()
        await announce(model, held=False)
        await asyncio.gather(late, answer(model, THE))

    run(scenario)


def test_the_requests_that_wait_learn_why_their_model_does_not_start(run, monkeypatch):
    async def scenario(rig):
        idle = await rig.add_model("b", on_demand=True)
        waiting = ask(rig, "b")
        await reported(rig, "b", waiting=1)
        await announce(idle, start_error="It could not start.")
        with pytest.raises(openai.InternalServerError, match="It could not start"):
            await waiting
        await announce(idle, start_error="")
        assert [await status_of(rig, f"/health{query}") for query in ("", "?model=b")] == [200, 503]
        await until(rig, "b", "status", "failed")
        monkeypatch.setattr(fleet, "_START_SECONDS", 0.01)
        with pytest.raises(openai.InternalServerError, match="'b' did not start within"):
            await ask(rig, "b")
        idle.publish(idle.replica.state())
        await until(rig, "b", "status", "serving")
        idle.publish()
        await until(rig, "b", "status", "idle")

    run(scenario)


def test_a_model_that_is_removed_takes_nothing_new_and_the_next_becomes_the_first(run):
    async def scenario(rig):
        other = await rig.add_model("b")
        stream, submit = await open_stream(rig)
        assert (await announce(rig, closed=True)).demand.open == 1
        with pytest.raises(openai.NotFoundError, match="This server has 'b'"):
            await ask(rig, "org/model")
        rig.replica.send(Output(submit.id, [THE]))
        assert (await anext(stream)).choices[0].text == " the"
        shown = await status(rig)
        assert (shown["model"], [each["status"] for each in shown["models"]]) == ("b", ["removing", "serving"])
        await rig.router.remove(rig.deployment)
        with pytest.raises(openai.APIError, match="removed the model 'org/model'"):
            await anext(stream)
        await asyncio.gather(call(rig, "/v1/completions", {"prompt": "Hello"}), answer(other, THE))
        async with rig.http.get("/metrics", headers=KEY) as response:
            assert 'shardline_replica_up{model="b",replica="r0"} 1.0' in await response.text()

    run(scenario)


def test_admin_bodies_name_their_model_and_a_new_models_settings_are_checked_at_once(run):
    async def scenario(rig):
        async def submitted(*arguments, **options):
            assert (await call(rig, *arguments, **options))[0] == 202
            rig.controller.outcomes.put_nowait(([], {}))
            return await rig.controller.commands.get()

        body = {"name": "b", "source": "org/b", "replicas": "0:1", "settings": {"tp": 2}, "timeout_seconds": 9}
        expected = AddModel(name="b", source="org/b", settings={"replicas": "0:1", "tp": 2}, timeout_seconds=9)
        assert await submitted("/admin/models", body) == expected
        assert (await submitted("/admin/models", {"source": "org/b"})).name == "org/b"
        removal = await submitted("/admin/models/org/b", {"force": True}, method="DELETE")
        assert removal == RemoveModel(name="org/b", force=True)
        assert (await submitted("/admin/sleep", {"model": "b"})).model == "b"
        assert (await submitted("/admin/wake?model=b")).model == "b"
        for path, body, param in [
            ("/admin/wake?model=b", {"model": "c"}, "model"),
            ("/admin/models", {"name": "b"}, "source"),
            ("/admin/models", {"source": "b", "replicas": "0"}, "replicas"),
            ("/admin/models", {"source": "b", "port": 1}, "port"),
            (
                "/admin/models",
                {"source": "b", "override_generation_config": {"top_p": 9}},
                "override_generation_config",
            ),
        ]:
            code, refusal = await call(rig, path, body)
            assert (code, refusal["error"]["param"]) == (400, param)

    run(scenario)


def test_metrics_and_log_lines_name_their_model(run, caplog):
    async def scenario(rig):
        other = await rig.add_model("b", served_model_name=("b", "bee"))
        await asyncio.gather(ask(rig, "bee"), answer(other, THE, THE))
        await call(rig, "/v1/completions", {"prompt": "Hello", "model": "private"})
        lost = ask(rig, "b")
        await other.replica.commands.get()
        other.replica.writer.close()
        await asyncio.gather(lost, answer(other, THE))
        await until(rig, "b", "open_requests", 0)
        async with rig.http.get("/metrics", headers=KEY) as response:
            samples = [each for one in text_string_to_metric_families(await response.text()) for each in one.samples]

        def by_model(name):
            return {each.labels["model"]: each.value for each in samples if each.name == f"shardline_{name}"}

        assert by_model("generated_tokens_total") == {"org/model": 0, "b": 3}
        assert by_model("key_generated_tokens_total") == {"": 0, "b": 3}
        assert by_model("requests_total") == {"": 1, "b": 2}
        unlabelled = {each.name for each in samples if each.name.startswith("shardline") and "model" not in each.labels}
        routers = {"shardline_router_up", "shardline_router_restarts_total"}
        assert unlabelled == {"shardline_stopping", "shardline_keys_file_fault", *routers}

    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append((TextLines().format(record), json.loads(JsonLines().format(record))))
    caplog.set_level(logging.INFO, "shardline_router")
    logging.getLogger("shardline_router").addHandler(handler)
    try:
        run(scenario)
    finally:
        logging.getLogger("shardline_router").removeHandler(handler)
    assert [line.get("model") for _, line in lines] == ["b", None, "b", "b", "b"]
    assert " b: Replica r0 has gone with 1 request(s) open" in lines[2][0]
