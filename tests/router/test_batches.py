"""/v1/files and /v1/batches through the openai client, and background requests in the router."""

import asyncio
import io
import json
import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path

import aiohttp
import openai
import pytest

from reciting import KEY, MODEL
from rig import answer, ask, serving
from shardline_core.messages import Cancel, Output, Submit
from shardline_router import limits
from shardline_router.protocols import database
from shardline_router.protocols.batches import jobs
from shardline_router.protocols.batches.lines import Result
from shardline_router.protocols.batches.store import FILE_NAME, BatchStore, BatchTables

PINNED = Path(__file__).with_name("batches-version-1.tar.xz")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
BACKGROUND = {"X-Shardline-Background": "true"}


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "shardline"


def line(custom_id, url=COMPLETIONS, **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": MODEL} | body})


def prompts(count):
    return [line(f"r{n}", prompt=f"Prompt {n}", max_tokens=1) for n in range(count)]


async def upload(client, lines, **fields):
    return await client.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch", **fields)


async def start(client, lines, url=COMPLETIONS, **fields):
    file = await upload(client, lines)
    return await client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **fields)


async def until(client, batch, status=None, completed=None):
    while True:
        batch = await client.batches.retrieve(batch.id)
        if batch.status == status or batch.request_counts.completed == completed:
            return batch
        assert batch.status in ("validating", "in_progress", "cancelling"), batch
        await asyncio.sleep(0.01)


async def results(client, file_id):
    return [json.loads(each) for each in (await client.files.content(file_id)).text.splitlines()]


async def answer_all(rig, submits=None):
    while True:
        if isinstance(submit := await rig.replica.commands.get(), Submit):
            rig.replica.send(Output(submit.id, [260], cached_tokens=0, finish="length"))
            (submits if submits is not None else []).append(submit)


async def finish(rig, batch):
    """Answers every line, and gives the batch and the lines' Submits."""
    answering = asyncio.create_task(answer_all(rig, submits := []))
    try:
        return await until(rig.client, batch, "completed"), submits
    finally:
        answering.cancel()


def later(monkeypatch, seconds):
    now = time.time
    clock = type("Clock", (), {"time": lambda: now() + seconds, "monotonic": time.monotonic})
    for module in database, jobs:
        monkeypatch.setattr(module, "time", clock)


@pytest.mark.parametrize(
    ("url", "body", "text"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}]}, lambda x: x["choices"][0]["message"]["content"]),
        ("/v1/responses", {"input": "Hi"}, lambda x: x["output"][0]["content"][0]["text"]),
    ],
)
def test_a_batch_gives_an_output_file_and_an_error_file(recite, url, body, text):
    async def scenario(rig):
        good = [line(name, url, temperature=0, **body) for name in "ab"]
        lines = [good[0], "{", "", line("c", url, temperature=-1, **body), good[0], line("d", prompt="x"), good[1]]
        expiry = {"anchor": "created_at", "seconds": 7200}
        made = await start(rig.client, lines, url, metadata={"job": "nightly"}, output_expires_after=expiry)
        assert (made.status, made.model, made.metadata) == ("validating", MODEL, {"job": "nightly"})
        batch = await until(rig.client, made, "completed")
        openai.types.Batch.model_validate(batch.to_dict())
        assert batch.request_counts.to_dict() == {"total": 6, "completed": 2, "failed": 4}
        assert batch.created_at <= batch.in_progress_at <= batch.completed_at < batch.expires_at
        assert batch.usage.input_tokens == sum(len(each.prompt) for each in rig.submits)
        assert batch.usage.total_tokens > batch.usage.input_tokens
        answers = {x["custom_id"]: text(x["response"]["body"]) for x in await results(rig.client, batch.output_file_id)}
        assert answers == dict.fromkeys("ab", "Hello there, my friend.")
        errors = {x["error"]["line"]: x for x in await results(rig.client, batch.error_file_id)}
        assert {number: (x["custom_id"], x["error"]["code"]) for number, x in errors.items()} == {
            2: (None, "invalid_json"),
            4: ("c", "invalid_value"),
            5: ("a", "duplicate_custom_id"),
            6: ("d", "mismatched_url"),
        }
        assert errors[4]["response"]["status_code"] == 400
        output = await rig.client.files.retrieve(batch.output_file_id)
        assert (output.purpose, output.expires_at - output.created_at) == ("batch_output", 7200)
        with pytest.raises(openai.ConflictError):
            await rig.client.batches.cancel(batch.id)
        with pytest.raises(openai.BadRequestError, match="purpose"):
            await rig.client.batches.create(input_file_id=output.id, endpoint=url, completion_window="24h")

    recite(scenario)


def test_a_file_with_no_request_or_too_many_lines_fails(run, monkeypatch):
    async def scenario(rig):
        batch = await until(rig.client, await start(rig.client, ["", "prompt,id", "Hello,1"]), "failed")
        assert [(each.line, each.code) for each in batch.errors.data] == [(2, "invalid_json"), (3, "invalid_json")]
        batch = await until(rig.client, await start(rig.client, prompts(4)), "failed")
        assert (batch.errors.data[0].code, batch.output_file_id) == ("too_many_lines", None)

    monkeypatch.setattr(limits, "MAX_BATCH_LINES", 3)
    run(scenario)


def test_files_and_batches_are_listed_in_pages_even_while_they_are_deleted(run, own_state):
    async def scenario(rig):
        files, batches = rig.client.files, rig.client.batches
        assert (await files.list()).data == [] and not own_state.exists()
        made = [await until(rig.client, await start(rig.client, ["x" * 600_000 * n + "é"]), "failed") for n in range(5)]
        assert [each.id async for each in batches.list(limit=2)] == [each.id for each in reversed(made)]
        ids = [each.input_file_id for each in made]
        assert [each.id async for each in files.list(limit=2, order="asc", purpose="batch")] == ids
        assert (await files.list(purpose="batch_output")).data == []
        assert (await files.content(ids[2])).text == "x" * 1_200_000 + "é"
        assert (await files.wait_for_processing(ids[2])).bytes == 1_200_002
        assert [(await files.delete(each.id)).id async for each in files.list(limit=2)] == ids[::-1]
        with pytest.raises(openai.NotFoundError):
            await files.content(ids[0])
        assert not list((own_state / "files").iterdir())

    run(scenario)


def test_bad_uploads_are_refused_and_leave_nothing(run, own_state, monkeypatch):
    async def scenario(rig):
        for data, fields, match in [
            (b"x", {"purpose": "fine-tune"}, "purpose: expected one of batch"),
            (b"", {}, "empty"),
            (b"x", {"expires_after": {"anchor": "created_at", "seconds": 5}}, "expires_after.seconds"),
            (b"x" * 1001, {}, "limit of 1000 bytes"),
        ]:
            with pytest.raises(openai.APIStatusError, match=match):
                await rig.client.files.create(file=("f", data), **{"purpose": "batch"} | fields)
        cut = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nabc'
        for kind, data in [
            ("application/json", b"{}"),
            *(("multipart/form-data" + x, cut) for x in ("", "; boundary=b")),
        ]:
            async with rig.http.post("/v1/files", data=data, headers=KEY | {"Content-Type": kind}) as response:
                assert response.status == 400
        assert not list((own_state / "files").iterdir())
        form = aiohttp.FormData({"purpose": "batch"}, quote_fields=False)
        form.add_field("file", io.BytesIO(b"x" * 900), filename="../../résumé.jsonl")
        async with rig.http.post("/v1/files", data=form, headers=KEY) as response:
            file = await response.json()
        assert file["filename"] == "../../résumé.jsonl" and (own_state / "files" / file["id"]).exists()
        with pytest.raises(openai.BadRequestError, match="used its share"):
            await upload(rig.client, ["x" * 900])
        await rig.client.files.delete(file["id"])
        await upload(rig.client, ["x" * 900])

    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_STORED_FILE_BYTES", 1500)
    run(scenario)


def test_a_job_whose_results_fill_the_storage_fails_and_keeps_them(run, monkeypatch):
    async def scenario(rig):
        batch = await start(rig.client, prompts(9))
        await answer(rig, 260)
        batch = await until(rig.client, batch, "failed")
        assert (batch.errors.data[0].code, len(await results(rig.client, batch.output_file_id))) == ("storage_full", 1)

    monkeypatch.setattr(limits, "MAX_STORED_FILE_BYTES", len("\n".join(prompts(9))) + 10)
    run(scenario)


def test_a_key_sees_only_its_own_and_its_limits_leave_it_room_for_interactive_requests(run, tmp_path):
    async def scenario(rig):
        own = rig.client.with_options(api_key="sk-own")
        batch = await start(own, prompts(5))
        for call, name in [
            *((each, batch.input_file_id) for each in (rig.client.files.content, rig.client.files.delete)),
            *((each, batch.id) for each in (rig.client.batches.retrieve, rig.client.batches.cancel)),
        ]:
            with pytest.raises(openai.NotFoundError):
                await call(name)
        with pytest.raises(openai.NotFoundError):
            await rig.client.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h")
        assert (await rig.client.files.list()).data == (await rig.client.batches.list()).data == []
        [first] = await rig.replica.take(1)
        assert (first.key, first.background) == ("own", True)
        asking = asyncio.create_task(own.completions.create(model=MODEL, prompt="Hello"))
        assert not (await answer(rig, 260)).background
        assert (await asking).choices[0].text == " the"

    (keys := tmp_path / "keys.yaml").write_text("keys: [{name: own, key: sk-own, max_sequences: 1}]\n")
    run(scenario, api_keys_file=str(keys))


def test_background_requests_have_a_queue_of_their_own_and_are_no_reason_to_scale(run):
    async def scenario(rig):
        waiting = [ask(rig, extra_headers=BACKGROUND) for _ in range(3)]
        assert all(each.background for each in await rig.replica.take(3))
        with pytest.raises(openai.RateLimitError):
            await ask(rig, extra_headers=BACKGROUND)
        load = rig.fleet.measure_load()
        assert (load.waiting, load.queue_seconds, load.refusals) == (0, 0, 0)
        asking = [ask(rig) for _ in range(3)]
        assert not any([(await answer(rig, 260)).background for _ in asking])
        await asyncio.gather(*asking)
        for each in waiting:
            each.cancel()

    run(scenario)


def test_cancelling_frees_the_replica_and_keeps_the_results_so_far(run):
    async def scenario(rig):
        batch = await start(rig.client, prompts(50))
        first, *running = await rig.replica.take(3)
        rig.replica.send(Output(first.id, [260], cached_tokens=0, finish="length"))
        running += await rig.replica.take(1)
        await rig.client.files.delete(batch.input_file_id)
        assert (await rig.client.batches.cancel(batch.id)).status == "cancelling"
        assert set(await rig.replica.take(3)) == {Cancel(each.id) for each in running}
        batch = await until(rig.client, batch, "cancelled")
        assert len(await results(rig.client, batch.output_file_id)) == batch.request_counts.completed == 1
        assert (await rig.client.batches.cancel(batch.id)).status == "cancelled"

    run(scenario)


def test_a_job_expires_with_an_error_for_each_line_left_and_later_goes_altogether(run, monkeypatch, own_state):
    async def first(rig):
        batch = await start(rig.client, prompts(6))
        await answer(rig, 260)
        await until(rig.client, batch, completed=1)
        later(monkeypatch, 86401)
        batch = await until(rig.client, batch, "expired")
        errors = await results(rig.client, batch.error_file_id)
        assert [each["error"]["code"] for each in errors] == ["batch_expired"] * 5
        answered = await results(rig.client, batch.output_file_id)
        assert sorted(each["custom_id"] for each in errors + answered) == [f"r{n}" for n in range(6)]

    async def second(rig):
        while list((own_state / "files").iterdir()) or (await rig.client.batches.list()).data:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    run(first)
    (own_state / "files" / f"file-{'0' * 32}").write_text("an upload that a kill cut short")
    later(monkeypatch, 32 * 86400)
    run(second)


def test_a_job_outlives_its_router_and_waits_for_one_with_its_model_and_key(run, own_state):
    batches = []

    async def first(rig):
        batches.append(batch := await start(rig.client, prompts(20)))
        for _ in range(7):
            await answer(rig, 260)
        await until(rig.client, batch, completed=7)
        await rig.client.files.delete(batch.input_file_id)

    async def stranger(rig):
        await until(rig.client, await start(rig.client, ["its own job comes after the other"]), "failed")
        assert rig.replica.commands.empty()

    async def second(rig):
        batch, submits = await finish(rig, batches[0])
        assert len(submits) == 13
        ids = [each["custom_id"] for each in await results(rig.client, batch.output_file_id)]
        assert sorted(ids) == sorted(f"r{n}" for n in range(20))

    async def other_key(rig):
        rig.client.api_key = "another"
        await stranger(rig)

    run(first)
    with (own_state / "files" / f"{batches[0].id}.output").open("ab") as output:
        output.write(b"what a router wrote, and was killed before it could commit" * 999)
    run(stranger, served_model_name=("another",))
    run(other_key, api_key="another")
    run(second)


def test_a_job_whose_model_is_being_removed_fails_no_line_and_goes_on_when_it_is_back(run, monkeypatch):
    monkeypatch.setattr(jobs, "RETRY_SECONDS", 0)

    async def scenario(rig):
        batch, publisher = await start(rig.client, prompts(200)), rig.controller.publisher
        await answer(rig, 260)
        publisher.closed = True
        await publisher.sync()
        answering = asyncio.create_task(answer_all(rig))
        while rig.router._batches.jobs._running:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        publisher.closed = False
        await publisher.sync()
        batch = await until(rig.client, batch, "completed")
        answering.cancel()
        assert batch.request_counts.to_dict() == {"total": 200, "completed": 200, "failed": 0}

    run(scenario)


def test_one_of_two_routers_runs_a_job_and_the_other_takes_over(run, served, cluster_state):
    async def scenario(rig):
        async with serving(served(), cluster_state, "ready") as other:
            batch = await start(other.client, prompts(10))
            taking = {asyncio.create_task(answer(each, 260)): each for each in (rig, other)}
            [done], [idle] = await asyncio.wait(taking, return_when=asyncio.FIRST_COMPLETED)
            await until(taking[idle].client, batch, completed=1)
            assert idle.cancel()
            await taking[done].router.drain(0)
            batch, submits = await finish(taking[idle], batch)
            assert (len(submits), batch.request_counts.completed) == (9, 10)

    run(scenario)


def test_a_result_that_two_routers_store_is_there_once(run, own_state):
    async def scenario(rig):
        batch = await until(rig.client, await start(rig.client, prompts(2)), "in_progress")
        store = BatchStore(own_state)
        await store.call(BatchTables.append, batch.id, [Result(1, True, b'{"custom_id": "r0"}\n')])
        store.database.close()
        batch, _ = await finish(rig, batch)
        assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
        assert [each["custom_id"] for each in await results(rig.client, batch.output_file_id)] == ["r1"]

    run(scenario)


def test_a_job_that_version_1_began_is_finished(run, own_state, monkeypatch):
    async def scenario(rig):
        [batch] = (await rig.client.batches.list()).data
        assert (batch.request_counts.completed, batch.metadata) == (2, {"job": "pinned"})
        assert (await rig.client.files.retrieve(batch.input_file_id)).filename == "in.jsonl"
        batch, submits = await finish(rig, batch)
        ids = [each["custom_id"] for each in await results(rig.client, batch.output_file_id)]
        assert (len(submits), sorted(ids)) == (3, [f"r{n}" for n in range(5)])
        assert [each["error"]["line"] for each in await results(rig.client, batch.error_file_id)] == [6]

    with tarfile.open(PINNED) as archive:
        archive.extractall(own_state, filter="data")
    with closing(sqlite3.connect(own_state / FILE_NAME)) as connection:
        [made] = connection.execute("SELECT expires - 30 * 86400 FROM files").fetchone()
    later(monkeypatch, made - time.time())
    run(scenario)
