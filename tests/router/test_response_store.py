"""The store of responses: its limits, its file, and servers that share it."""

import asyncio
import lzma
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from shardline_core.errors import ApiError
from shardline_router.protocols.chats import unpack_reasoning
from shardline_router.protocols.responses import store as module
from shardline_router.protocols.responses.schema import Item
from shardline_router.protocols.responses.store import FILE_NAME, KEEP_SECONDS, ResponseStore

PINNED = Path(__file__).with_name("responses-version-1.sqlite.xz")


def response(name):
    return {"id": name, "output": [{"type": "message", "id": f"msg_{name}", "role": "assistant", "content": name}]}


def said(text):
    return [Item(role="user", content=text)]


async def has(store, key, name):
    try:
        return bool(await store.get(key, name))
    except ApiError as error:
        assert error.status == 404
        return False


def query(folder, text):
    with closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        return connection.execute(text).fetchone()[0]


@pytest.fixture
def using(tmp_path):
    def run(scenario):
        with closing(ResponseStore(tmp_path)) as store:
            asyncio.run(scenario(store))

    return run


def test_a_conversation_is_kept_once_privately_and_goes_with_its_last_response(using, tmp_path):
    async def scenario(store):
        for turn in range(50):
            items, _ = await store.recall("a", f"r{turn - 1}" if turn else None, said(f"secret {turn}"))
            assert await store.save("a", response(f"r{turn}"), items)
        assert query(tmp_path, "SELECT count(*) FROM items") == 100
        assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
        for turn in range(49):
            await store.delete("a", f"r{turn}")
        assert len(await store.inputs("a", "r49")) == 99
        await store.delete("a", "r49")
        assert (query(tmp_path, "SELECT count(*) FROM items"), query(tmp_path, "SELECT bytes FROM usage")) == (0, 0)

    using(scenario)


def test_a_key_that_fills_the_store_loses_its_own_oldest(using, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_STORED_BYTES", 100_000)

    async def scenario(store):
        await store.save("modest", response("m"), said("m" * 20_000))
        for turn in range(30):
            await store.save("greedy", response(f"g{turn}"), said(f"{turn:10000}"))
        kept = [await has(store, "greedy", f"g{turn}") for turn in range(30)]
        assert (await has(store, "modest", "m"), kept) == (True, [False] * 23 + [True] * 7)
        assert query(tmp_path, "SELECT sum(length(data)) FROM items") < 100_000

    using(scenario)


def test_a_response_expires_but_a_later_turn_keeps_its_history(using, tmp_path, monkeypatch):
    async def scenario(store):
        now = time.time()
        await store.save("a", response("old"), said("one"))
        monkeypatch.setattr(time, "time", lambda: now + KEEP_SECONDS - 60)
        await store.save("a", response("new"), (await store.recall("a", "old", said("two")))[0])
        monkeypatch.setattr(time, "time", lambda: now + KEEP_SECONDS + 60)
        assert not await has(store, "a", "old")
        assert [item.content for item in await store.inputs("a", "new")] == ["one", "old", "two"]
        assert query(tmp_path, "SELECT count(*) FROM responses") == 1

    using(scenario)


def test_references_cannot_bring_in_more_than_a_body_holds(using):
    async def scenario(store):
        await store.save("a", response("r"), [Item(id="large", role="user", content="a" * (1 << 20))])
        with pytest.raises(ApiError, match="bytes of stored items"):
            await store.recall("a", None, [Item(id="large")] * 17)

    using(scenario)


def test_servers_that_start_at_once_share_the_folder(tmp_path):
    async def scenario(stores):
        saves = [
            store.save("a", response(f"r{i}.{n}"), said("same")) for n in range(10) for i, store in enumerate(stores)
        ]
        assert all(await asyncio.gather(*saves))
        assert await has(stores[0], "a", "r3.9")
        for store in stores:
            store.close()

    asyncio.run(scenario([ResponseStore(tmp_path / "new") for _ in range(4)]))


def test_a_locked_store_does_not_hold_up_the_event_loop(using, tmp_path):
    async def scenario(store):
        await store.save("a", response("first"), said("one"))
        with closing(sqlite3.connect(tmp_path / FILE_NAME)) as other:
            other.execute("BEGIN IMMEDIATE")
            saving = asyncio.create_task(store.save("a", response("second"), said("two")))
            assert not (await asyncio.wait([saving], timeout=0.05))[0]
        assert await saving

    using(scenario)


@pytest.mark.parametrize("content", ["newer", "garbage"])
def test_a_file_that_cannot_be_read_is_left_as_it_is(using, tmp_path, content):
    async def scenario(store):
        assert not await store.save("a", response("r"), said("one"))
        with pytest.raises(ApiError) as failure:
            await store.get("a", "r")
        assert failure.value.status == 503

    with closing(sqlite3.connect(path := tmp_path / FILE_NAME)) as connection:
        connection.execute("PRAGMA user_version = 2")
    path.write_bytes(before := path.read_bytes() if content == "newer" else b"garbage" * 999)
    using(scenario)
    assert path.read_bytes() == before


def test_a_conversation_that_version_1_stored_goes_on(recite, tmp_path, monkeypatch):
    async def scenario(rig):
        responses = rig.client.responses
        stored = await responses.retrieve(last)
        assert stored.output_text == '{"city": "Oslo", "degrees": 17}'
        assert unpack_reasoning(stored.output[0].encrypted_content) == "Now I know."
        assert (await responses.create(input="Thanks.", previous_response_id=last)).store
        [prompt] = rig.prompts()
        assert all(
            text in prompt for text in ("Weather?", "I need a tool.", "get_weather", "17 degrees", "Now I know.")
        )

    (tmp_path / FILE_NAME).write_bytes(lzma.decompress(PINNED.read_bytes()))
    last = query(tmp_path, "SELECT id FROM responses ORDER BY created DESC")
    monkeypatch.setattr(module, "KEEP_SECONDS", time.time())
    recite(scenario, state_dir=str(tmp_path))
