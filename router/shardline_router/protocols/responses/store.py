"""Keeps stored responses in SQLite.

A key's items form a tree, in which a node is the hash of its parent and its item. A response points at its last item,
so a conversation's turns share their history, whether the client chains responses or sends it all again. An item goes
with the last response that leads through it.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from shardline_core.errors import ApiError, first_line, invalid, quote
from shardline_router.limits import MAX_BODY_BYTES
from shardline_router.protocols.responses.schema import Item
from shardline_router.protocols.validation import Json

logger = logging.getLogger(__name__)
T = TypeVar("T")

VERSION = 1
FILE_NAME = "responses.sqlite"
KEEP_SECONDS = 30 * 86400
MAX_STORED_BYTES = 1 << 30
WAIT_SECONDS = 10  # for the store's thread and for another server's lock, together
_ROW_BYTES = 256  # about what a row's ids and indexes take
_EXPIRED_AT_ONCE = 64
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE items (node BLOB PRIMARY KEY, parent BLOB, key TEXT, id TEXT, data BLOB);
CREATE INDEX items_by_parent ON items (parent);
CREATE INDEX items_by_id ON items (key, id);
CREATE TABLE responses (id TEXT PRIMARY KEY, key TEXT, created REAL, last_input BLOB, last_item BLOB, data BLOB);
CREATE INDEX responses_by_age ON responses (created);
CREATE INDEX responses_by_key ON responses (key, created);
CREATE INDEX responses_by_item ON responses (last_item);
CREATE TABLE usage (key TEXT PRIMARY KEY, bytes INTEGER);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class ResponseStore:
    """Serves the store's calls on a thread of its own. Each is one transaction, so servers may share the file."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._thread = ThreadPoolExecutor(1, "response-store")
        self._connection: sqlite3.Connection | None = None
        self._failing = False

    async def save(self, key: str, response: Json, inputs: list[Item]) -> bool:
        """Stores a response that followed those items, and tells whether it could."""
        try:
            await self._call(_Tables.save, key, response, inputs, create=True)
        except ApiError:
            return False
        return True

    async def get(self, key: str, response_id: str) -> bytes:
        """Returns a response as JSON. This and the next two raise a 404 if the key has no such response."""
        return await self._call(_Tables.get, key, response_id)

    async def inputs(self, key: str, response_id: str) -> list[Item]:
        """Returns all the items that a response followed, each with an id."""
        return await self._call(_Tables.inputs, key, response_id)

    async def delete(self, key: str, response_id: str) -> None:
        await self._call(_Tables.delete, key, response_id)

    async def recall(
        self, key: str, previous: str | None, items: list[Item], limit: int = MAX_BODY_BYTES
    ) -> tuple[list[Item], int]:
        """Returns the previous response's history and then `items` with references resolved, and the bytes read.

        Raises ApiError if those would pass the limit.
        """
        if not previous and all(item.kind != "item_reference" for item in items):
            return items, 0
        return await self._call(_Tables.recall, key, previous, items, limit)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is closed already
            self._thread.submit(self._disconnect)
        self._thread.shutdown(wait=False)

    async def _call(self, work: Callable[..., T], *arguments: Any, create: bool = False) -> T:
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                result = await asyncio.wrap_future(self._thread.submit(self._transact, work, arguments, create))
        except (OSError, sqlite3.Error) as error:
            if not self._failing:
                logger.warning("Responses cannot be stored in %s: %s. See --state-dir", self._path, first_line(error))
            self._failing = True
            raise ApiError(503, "store_unavailable", "Stored responses cannot be read now. The log says why.") from None
        self._failing &= not create
        return result

    def _transact(self, work: Callable[..., T], arguments: tuple[Any, ...], create: bool) -> T:
        if not os.path.exists(self._path):  # noqa: PTH110 (unlike Path.exists, it takes a closed folder for empty)
            self._disconnect()
            if not create:
                with contextlib.closing(sqlite3.connect(":memory:")) as empty:
                    empty.executescript(_SCHEMA)
                    return work(_Tables(empty), *arguments)
        connection = self._connection = self._connection or self._connect()
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            (tables := _Tables(connection)).expire()
            return work(tables, *arguments)

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as setup, contextlib.ExitStack() as on_failure:
            # Two servers may start at once, and SQLite does not wait for a lock while it changes the journal's mode.
            setup.callback(os.close, folder := os.open(self._path.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_EX)
            self._path.touch(0o600)  # SQLite gives its other files the same mode
            connection = sqlite3.connect(self._path, WAIT_SECONDS / 2, isolation_level=None)
            on_failure.callback(connection.close)
            if not (version := connection.execute("PRAGMA user_version").fetchone()[0]):
                connection.executescript(_SCHEMA)
            elif version != VERSION:
                raise sqlite3.DatabaseError(f"it has version {version}, and this Shardline reads version {VERSION}")
            connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
            on_failure.pop_all()
        return connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


class _Tables:
    """Reads and changes the tables within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._now = time.time()
        self._recalled = self._limit = 0

    def save(self, key: str, response: Json, inputs: list[Item]) -> None:
        last_input = self._add_items(key, sha256(key.encode()).digest(), inputs)
        last_item = self._add_items(key, last_input, msgspec.convert(response["output"], list[Item]))
        data = msgspec.json.encode(response)
        row = response["id"], key, self._now, last_input, last_item, data
        self._run("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", *row)
        self._count(key, len(data) + _ROW_BYTES)
        # The key that holds the most gives way, so one key cannot push out another's smaller share.
        while self._one("SELECT sum(bytes) FROM usage") > MAX_STORED_BYTES:
            largest = self._one("SELECT key FROM usage ORDER BY bytes DESC")
            oldest = self._one("SELECT id FROM responses WHERE key = ? AND id != ? ORDER BY created", largest, row[0])
            if oldest is None:
                break
            self._remove(oldest)

    def get(self, key: str, response_id: str) -> bytes:
        return self._column("data", key, response_id)

    def inputs(self, key: str, response_id: str) -> list[Item]:
        path = self._path_to(self._column("last_input", key, response_id), None)
        return [replace(item, id=item_id) for item_id, item in path]

    def delete(self, key: str, response_id: str) -> None:
        self._column("last_item", key, response_id)
        self._remove(response_id)

    def recall(self, key: str, previous: str | None, items: list[Item], limit: int) -> tuple[list[Item], int]:
        param, recalled, self._limit = "previous_response_id", [], limit
        if previous:
            if (last := self._find("last_item", key, previous)) is None:
                raise invalid(param, _absent(f"The previous response {quote(previous)}"), "previous_response_not_found")
            recalled = [item for _, item in self._path_to(last, param)]
        for i, item in enumerate(items):
            if item.kind == "item_reference":
                data = self._one("SELECT data FROM items WHERE key = ? AND id = ? ORDER BY rowid", key, item.id)
                if data is None:
                    raise ApiError(404, "item_not_found", _absent(f"The item {quote(item.id)}"), f"input[{i}].id")
                item = self._decode(data, "input")
            recalled.append(item)
        return recalled, self._recalled

    def expire(self) -> None:
        query = "SELECT id FROM responses WHERE created < ? ORDER BY created LIMIT ?"
        for (response_id,) in self._run(query, self._now - KEEP_SECONDS, _EXPIRED_AT_ONCE).fetchall():
            self._remove(response_id)

    def _find(self, column: str, key: str, response_id: str) -> bytes | None:
        query = f"SELECT {column} FROM responses WHERE id = ? AND key = ? AND created >= ?"
        found: bytes | None = self._one(query, response_id, key, self._now - KEEP_SECONDS)
        return found

    def _column(self, column: str, key: str, response_id: str) -> bytes:
        if (found := self._find(column, key, response_id)) is None:
            raise ApiError(404, "response_not_found", _absent(f"The response {quote(response_id)}"))
        return found

    def _path_to(self, node: bytes, param: str | None) -> list[tuple[str, Item]]:
        path = []
        while row := self._run("SELECT parent, id, data FROM items WHERE node = ?", node).fetchone():
            node, item_id, data = row
            path.append((item_id, self._decode(data, param)))
        return path[::-1]

    def _decode(self, data: bytes, param: str | None) -> Item:
        """Reads an item. If `param` brought it into a request, it counts against the limit."""
        self._recalled += len(data) + _ROW_BYTES
        if param and self._recalled > self._limit:
            message = f"{param} brings in more than {self._limit} bytes of stored items. Start a new conversation."
            raise invalid(param, message, "context_length_exceeded")
        return msgspec.json.decode(data, type=Item)

    def _add_items(self, key: str, node: bytes, items: Iterable[Item]) -> bytes:
        """Adds the items that the tree lacks below a node, and returns the last one's node."""
        for item in items:
            parent, data = node, msgspec.json.encode(item)
            node = sha256(parent + data).digest()
            row = node, parent, key, item.id or f"item_{node[:16].hex()}", data
            if self._run("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?, ?)", *row).rowcount:
                self._count(key, len(data) + _ROW_BYTES)
        return node

    def _remove(self, response_id: str) -> None:
        query = "SELECT key, last_item, length(data) FROM responses WHERE id = ?"
        key, node, size = self._run(query, response_id).fetchone()
        self._run("DELETE FROM responses WHERE id = ?", response_id)
        self._count(key, -size - _ROW_BYTES)
        unused = """SELECT parent, length(data) FROM items AS item WHERE node = ?
            AND NOT EXISTS (SELECT 1 FROM items WHERE parent = item.node)
            AND NOT EXISTS (SELECT 1 FROM responses WHERE last_item = item.node)"""
        while row := self._run(unused, node).fetchone():
            self._run("DELETE FROM items WHERE node = ?", node)
            node, size = row
            self._count(key, -size - _ROW_BYTES)

    def _count(self, key: str, size: int) -> None:
        self._run("INSERT INTO usage VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET bytes = bytes + ?", key, size, size)

    def _run(self, query: str, *values: object) -> sqlite3.Cursor:
        return self._connection.execute(query, values)

    def _one(self, query: str, *values: object) -> Any:
        row = self._run(f"{query} LIMIT 1", *values).fetchone()
        return row and row[0]


def _absent(what: str) -> str:
    return f"{what} was not found. It was not stored with this API key, or it was deleted, or it has expired."
