"""Keeps stored responses in SQLite.

A key's items form a tree, in which a node is the hash of its parent and its item. A response points at its last item,
so a conversation's turns share their history, whether the client chains responses or sends it all again. An item goes
with the last response that leads through it.
"""

import logging
import sqlite3
from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from shardline_core.errors import ApiError, invalid, quote
from shardline_router.limits import MAX_BODY_BYTES
from shardline_router.protocols.database import Database, Tables
from shardline_router.protocols.responses.schema import Item
from shardline_router.protocols.validation import Json

logger = logging.getLogger(__name__)
T = TypeVar("T")

VERSION = 1
FILE_NAME = "responses.sqlite"
KEEP_SECONDS = 30 * 86400
MAX_STORED_BYTES = 1 << 30
_ROW_BYTES = 256  # about what a row's ids and indexes take
_EXPIRED_AT_ONCE = 64
_SCHEMA = """
CREATE TABLE items (node BLOB PRIMARY KEY, parent BLOB, key TEXT, id TEXT, data BLOB);
CREATE INDEX items_by_parent ON items (parent);
CREATE INDEX items_by_id ON items (key, id);
CREATE TABLE responses (id TEXT PRIMARY KEY, key TEXT, created REAL, last_input BLOB, last_item BLOB, data BLOB);
CREATE INDEX responses_by_age ON responses (created);
CREATE INDEX responses_by_key ON responses (key, created);
CREATE INDEX responses_by_item ON responses (last_item);
CREATE TABLE usage (key TEXT PRIMARY KEY, bytes INTEGER);
"""


class ResponseStore:
    """Stores each key's responses. Each call is one transaction."""

    def __init__(self, folder: Path) -> None:
        self._database = Database(folder / FILE_NAME, _SCHEMA, VERSION, "responses", logger)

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
        if not needs_recall(previous, items):
            return items, 0
        return await self._call(_Tables.recall, key, previous, items, limit)

    def close(self) -> None:
        self._database.close()

    async def _call(self, work: Callable[..., T], *arguments: Any, create: bool = False) -> T:
        def transaction(connection: sqlite3.Connection) -> T:
            (tables := _Tables(connection)).expire()
            return work(tables, *arguments)

        return await self._database.run(transaction, create)


def needs_recall(previous: str | None, items: list[Item]) -> bool:
    return bool(previous) or any(item.kind == "item_reference" for item in items)


class _Tables(Tables):
    """Reads and changes the tables within one transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__(connection)
        self._recalled = self._limit = 0

    def save(self, key: str, response: Json, inputs: list[Item]) -> None:
        if self._one("SELECT id FROM responses WHERE id = ? AND key = ?", response["id"], key):  # it was resumed
            self._remove(response["id"])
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


def _absent(what: str) -> str:
    return f"{what} was not found. It was not stored with this API key, or it was deleted, or it has expired."
