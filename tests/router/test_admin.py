"""The admin routes, and what becomes of requests while replicas are changed."""

import asyncio
import contextlib
import logging
from itertools import permutations

import openai
import pytest
from msgspec.structs import replace

from rig import DONE, OPTIONS, ScriptedReplica, ask, join, open_stream, status_of
from shardline_cluster.control.record import KEPT_OPERATIONS, MAX_OPEN_OPERATIONS
from shardline_cluster.state import OperationFailed
from shardline_core.admin.record import Progress
from shardline_core.errors import ApiError, SetupError
from shardline_core.messages import PAUSED, Output, Paused
from shardline_core.settings import ServeSettings

ADMIN = {"Authorization": f"Bearer {OPTIONS.admin_key}"}


async def post(rig, route, body=None, headers=None, **options):
    async with rig.http.post(f"/admin/{route}", json=body, headers=ADMIN | (headers or {}), **options) as response:
        return response.status, await response.json()


async def get(rig, route):
    async with rig.http.get(f"/admin/{route}", headers=ADMIN) as response:
        return await response.json()


async def begin_change(rig, model):
    """Up to the point where the replica takes no more, and the router has said so."""
    rig.controller.model = model
    await post(rig, "rollback")
    await rig.controller.commands.get()
    rig.replica.announce(PAUSED)
    assert await rig.replica.commands.get() == Paused()


async def until_refused(rig):
    """Fills the line of waiting requests, and returns them."""
    pending = {ask(rig) for _ in range(4)}
    [refused], waiting = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    with pytest.raises(openai.RateLimitError, match="3 requests wait"):
        await refused
    return waiting


def test_a_request_waits_out_a_change_and_is_tokenized_for_the_new_model(run, served, sentencepiece):
    async def scenario(rig):
        stream, running = await open_stream(rig)
        await begin_change(rig, served(epoch=2, version="v2", tokenizer=sentencepiece))
        waiting = await until_refused(rig)
        assert await status_of(rig, "/health") == 200

        rig.replica.send(Output(running.id, [260], finish="length"))
        assert [(chunk.choices[0].text, chunk.system_fingerprint) async for chunk in stream] == [(" the", "v1")]
        rig.replica.announce(2)
        for _ in waiting:
            submit = await rig.replica.commands.get()
            assert submit.prompt == sentencepiece.encode("Hello", True)
            rig.replica.send(Output(submit.id, sentencepiece.encode("cat", False), cached_tokens=0, finish="length"))
        replies = await asyncio.gather(*waiting)
        assert {(reply.choices[0].text, reply.system_fingerprint) for reply in replies} == {(" cat", "v2")}

    run(scenario)


def test_a_request_that_the_other_replica_has_no_room_for_waits_rather_than_fails(run, served):
    async def scenario(rig):
        other = await ScriptedReplica("r1").listen()
        rig.publish(rig.replica.state(), other.state())
        await begin_change(rig, served(epoch=2, version="v2"))
        pending = [ask(rig) for _ in range(4)]
        for submit in [await other.commands.get() for _ in range(3)]:
            other.send(Output(submit.id, [260], cached_tokens=0, finish="length"))
        other.send(Output((await other.commands.get()).id, [260], cached_tokens=0, finish="length"))
        assert {reply.system_fingerprint for reply in await asyncio.gather(*pending)} == {"v1"}
        other.server.close()

    run(scenario)


def test_a_forced_change_ends_streams_with_its_cause(run, served):
    async def scenario(rig):
        stream, _ = await open_stream(rig)
        await begin_change(rig, served(epoch=2))
        rig.replica.announce(None, forced=True)
        with pytest.raises(openai.APIError, match="forced a change of replica r0"):
            await anext(stream)

    run(scenario)


def test_requests_that_waited_get_503_once_the_server_sleeps(run):
    async def scenario(rig):
        await begin_change(rig, None)
        waiting = await until_refused(rig)
        rig.publish(rig.replica.state("asleep"), asleep=True)
        assert {error.code for error in await asyncio.gather(*waiting, return_exceptions=True)} == {"asleep"}
        assert await status_of(rig, "/health") == 503

    run(scenario)


def test_operations_run_one_at_a_time_and_show_their_progress(run):
    async def scenario(rig):
        status, first = await post(rig, "quantize", {"scheme": "int8"}, {"X-Shardline-User": "ops"})
        assert (status, first["state"], first["user"], first["address"]) == (202, "running", "ops", "127.0.0.1")
        assert (first["progress"]["stage"], first["previous_version"]) == ("queued", None)
        _, second = await post(rig, "reshard", {"tp": 2})
        assert (await rig.controller.commands.get()).scheme == "int8"
        rig.publish(rig.replica.state(), progress=Progress("loading", 1, 4))
        stages = [each["progress"] for each in (await get(rig, "operations"))["operations"]]
        assert stages == [{"stage": "loading", "done": 1, "total": 4}, {"stage": "queued", "done": 0, "total": 0}]

        rig.controller.outcomes.put_nowait(([{"replica": "r0", "rank": 0}], {}))
        assert (await rig.controller.commands.get()).tp == 2
        done = await get(rig, f"operations/{first['id']}")
        assert (done["state"], done["results"]) == ("done", [{"replica": "r0", "rank": 0}])
        assert (await get(rig, f"operations/{second['id']}"))["state"] == "running"
        assert await status_of(rig, "/admin/operations/op-0", OPTIONS.admin_key) == 404

    run(scenario)


async def cancel(rig, operation, query="", headers=None):
    async with rig.http.delete(f"/admin/operations/{operation['id']}{query}", headers=ADMIN | (headers or {})) as reply:
        return reply.status, await reply.json()


def test_a_cancelled_operation_ends_as_failed_and_the_next_one_runs(run):
    async def scenario(rig):
        running, queued, last = [(await post(rig, "reshard", {"tp": tp}))[1] for tp in (2, 3, 4)]
        assert (await rig.controller.commands.get()).tp == 2
        assert (await cancel(rig, queued, headers={"Authorization": f"Bearer {OPTIONS.api_key}"}))[0] == 401
        for _ in range(2):
            status, ended = await cancel(rig, queued, headers={"X-Shardline-User": "ops"})
            assert (status, ended["state"], ended["error"]["code"]) == (200, "failed", "cancelled")
            assert ended["error"]["message"] == "It was cancelled by 'ops' at 127.0.0.1."
        assert (await cancel(rig, running))[0] == 202
        status, ended = await cancel(rig, running, "?wait=true")
        assert (status, ended["state"], ended["error"]["code"]) == (200, "failed", "cancelled")

        assert (await rig.controller.commands.get()).tp == 4
        rig.controller.outcomes.put_nowait(DONE)
        await rig.controller.queue.wait(last["id"])
        assert [(await cancel(rig, each))[0] for each in (last, {"id": "op-0"})] == [409, 404]

    run(scenario)


def test_a_cancel_that_comes_too_late_says_so(run):
    async def scenario(rig):
        async def perform(command):
            rig.controller.commands.put_nowait(command)
            return await rig.controller.cancellation.run(taking_effect())

        async def taking_effect():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            return DONE

        rig.controller.perform = perform
        _, operation = await post(rig, "wake")
        await rig.controller.commands.get()
        status, answer = await cancel(rig, operation, "?wait=true")
        assert (status, "took effect" in answer["error"]["message"]) == (409, True)
        assert (await get(rig, f"operations/{operation['id']}"))["state"] == "done"

    run(scenario)


def test_only_a_forced_rollback_cancels_what_is_ahead_of_it_and_it_has_a_deadline_too(run):
    async def scenario(rig):
        await post(rig, "rollback", {"drain_seconds": 0})
        await post(rig, "rollback", {"drain_seconds": 0})
        await rig.controller.commands.get()
        assert [each["state"] for each in (await get(rig, "operations"))["operations"]] == ["running"] * 2
        _, forced = await post(rig, "rollback", {"force": True, "drain_seconds": 0, "timeout_seconds": 0.05})
        await post(rig, "wake")
        while (await rig.controller.commands.get()).route != "wake":
            pass
        errors = [each["error"] for each in (await get(rig, "operations"))["operations"]]
        assert [error and error["code"] for error in errors] == ["cancelled", "cancelled", "timed_out", None]
        assert forced["id"] in errors[0]["message"]

    run(scenario)


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (SetupError("no such folder"), 400, "no such folder"),
        (OperationFailed("asleep", conflict=True), 409, "asleep"),
        (OperationFailed("rank 1 died"), 500, "rank 1 died"),
        (KeyError("a bug"), 500, "unexpectedly"),
    ],
)
def test_waiting_gives_the_cause_and_the_next_operation_still_runs(run, failure, status, message):
    async def scenario(rig):
        for outcome in (failure, DONE):
            rig.controller.outcomes.put_nowait(outcome)
        answered, failed = await post(rig, "wake?wait=true")
        assert (answered, failed["state"]) == (status, "failed")
        assert message in failed["error"]["message"]
        assert (await post(rig, "wake?wait=True"))[0] == 200

    run(scenario)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("load", {}, "source is required"),
        ("load", {"source": ""}, "source"),
        ("load", {"source": "a\nb"}, "source"),
        ("load", {"sorce": "a"}, "Did you mean source"),
        ("load", {"source": "a", "drain_seconds": -1}, "drain_seconds"),
        ("load", {"source": "a", "drain_seconds": float("nan")}, "drain_seconds"),
        ("load", {"source": "a" * 70000}, "65536"),
        ("load", [], "JSON object"),
        ("reshard", {"tp": 0}, "tp"),
        *[("scale", {"replicas": value}, "replicas") for value in (0, -1, 1.5, True, 10**30, "3:2", "0:0", "1:", "²")],
        ("reshard", {"tp": "2"}, "tp"),
        ("save", {"target": "a", "format": "pickle"}, "format"),
        ("rpc", {"method": "__init__"}, "checksum or memory"),
        ("rpc", {"method": "Swap"}, "checksum or memory"),
        ("rpc", {"method": "memory", "args": {"x": 1}}, "takes no args"),
        ("wake?wait=maybe", None, "maybe"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_command_is_refused_and_starts_nothing(run, route, body, words):
    async def scenario(rig):
        status, answer = await post(rig, route, body)
        assert status in (400, 413)
        assert words in answer["error"]["message"]
        assert await get(rig, "operations") == {"operations": []}

    run(scenario)


def test_only_the_admin_key_starts_an_operation_and_only_so_many(run):
    async def scenario(rig):
        assert (await post(rig, "sleep", None, {"Authorization": f"Bearer {OPTIONS.api_key}"}))[0] == 401
        statuses = [(await post(rig, "sleep"))[0] for _ in range(MAX_OPEN_OPERATIONS + 1)]
        assert statuses == [202] * MAX_OPEN_OPERATIONS + [429]

    run(scenario)


def test_polling_does_not_push_a_change_out_of_the_record(run):
    async def scenario(rig):
        for _ in range(KEPT_OPERATIONS + 3):
            rig.controller.outcomes.put_nowait(DONE)
        _, change = await post(rig, "wake?wait=1")
        for _ in range(KEPT_OPERATIONS + 2):
            await post(rig, "rpc?wait=1", {"method": "memory"})
        record = (await get(rig, "operations"))["operations"]
        assert (record[0]["id"], len(record)) == (change["id"], 1 + KEPT_OPERATIONS)

    run(scenario)


def test_a_urls_secrets_stay_out_of_the_models_name():
    settings = ServeSettings(model="https://me:hunter2@example.test/model?X-Amz-Signature=hunter3")
    assert (settings.public_model, "hunter" in repr(settings)) == ("https://example.test/model", False)


def test_a_urls_secrets_stay_out_of_the_record_and_the_log(run, caplog):
    async def scenario(rig):
        url = "https://me:hunter2@example.test/model?X-Amz-Signature=hunter3"
        rig.controller.outcomes.put_nowait(SetupError(f"{url} is missing."))
        _, failed = await post(rig, "load?wait=1", {"source": url, "key_file": url})
        assert failed["parameters"]["source"] == "https://example.test/model"
        assert "hunter" not in str(failed)

    with caplog.at_level(logging.INFO):
        run(scenario)
    assert "127.0.0.1 asks for load" in caplog.text
    assert "hunter" not in caplog.text


def test_the_log_line_of_a_request_that_waited_has_the_failures_code(run, caplog):
    async def scenario(rig):
        rig.controller.outcomes.put_nowait(ApiError(404, "adapter_not_found", "There is no such adapter."))
        async with rig.http.delete("/admin/adapters/a?wait=1", headers=ADMIN) as response:
            assert response.status == 404

    run(scenario)
    assert "/admin/adapters/{name} 404 adapter_not_found in" in caplog.text


@pytest.mark.parametrize("force", [False, True])
def test_a_removed_adapters_requests_run_on_unless_forced(run, served, force):
    async def scenario(rig):
        publisher = rig.controller.publisher
        await rig.controller.relist(served(adapters={"a": served(adapter="id")}))
        stream, running = await open_stream(rig, extra_body={"model": "a"})
        assert running.adapter == "id"
        await rig.controller.relist(served())
        with pytest.raises(openai.NotFoundError):
            await ask(rig, extra_body={"model": "a"})
        assert await publisher.drain_adapters(0, force) == (set() if force else {"id"})
        rig.replica.send(Output(running.id, [260], finish="length"))
        with pytest.raises(openai.APIError, match="forced the removal") if force else contextlib.nullcontext():
            assert [chunk.choices[0].text async for chunk in stream] == [" the"]
        assert await publisher.drain_adapters(60, False) == set()

    run(scenario)


def test_an_adapters_requests_avoid_a_replica_that_lacks_it(run, served):
    async def scenario(rig):
        other = await join(rig)
        await rig.controller.relist(served(adapters={"a": served(adapter="id")}))
        for lacking, able in permutations([rig.replica, other]):
            rig.publish(replace(lacking.state(), unusable_adapters={"id": "it is gone"}), able.state())
            for _ in range(2):
                pending = ask(rig, extra_body={"model": "a"})
                [submit] = await able.take(1)
                able.send(Output(submit.id, [260], cached_tokens=0, finish="length"))
                assert (await pending).choices[0].text == " the"

    run(scenario)
