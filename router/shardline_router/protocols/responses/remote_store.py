"""Carries the calls of a `ResponseStore` from a router on another node to the coordinator's."""

import asyncio
import io

import msgspec
from aiohttp import web
from msgspec import Struct

from shardline_core.errors import ApiError
from shardline_router.limits import MAX_BODY_BYTES
from shardline_router.protocols.forwarding import CoordinatorPort
from shardline_router.protocols.responses.schema import Item
from shardline_router.protocols.responses.store import ResponseStore, needs_recall
from shardline_router.protocols.validation import Json

STORE_PATH = "/response-store"


class Save(Struct, tag=True):
    key: str
    response: Json
    inputs: list[Item]


class Get(Struct, tag=True):
    key: str
    id: str


class Inputs(Struct, tag=True):
    key: str
    id: str


class Delete(Struct, tag=True):
    key: str
    id: str


class Recall(Struct, tag=True):
    key: str
    previous: str | None
    items: list[Item]
    limit: int


Call = Save | Get | Inputs | Delete | Recall


class Result(Struct, omit_defaults=True):
    """Holds whichever of these a call gives."""

    saved: bool = False
    data: bytes = b""
    items: list[Item] = []
    size: int = 0
    error: tuple[int, str, str, str | None] | None = None  # an ApiError's arguments


class RemoteResponseStore:
    """Has the methods of `ResponseStore`, and calls the coordinator's."""

    def __init__(self, coordinator: CoordinatorPort) -> None:
        self._coordinator = coordinator

    async def save(self, key: str, response: Json, inputs: list[Item]) -> bool:
        try:
            return (await self._call(Save(key, response, inputs))).saved
        except ApiError:
            return False

    async def get(self, key: str, response_id: str) -> bytes:
        return (await self._call(Get(key, response_id))).data

    async def inputs(self, key: str, response_id: str) -> list[Item]:
        return (await self._call(Inputs(key, response_id))).items

    async def delete(self, key: str, response_id: str) -> None:
        await self._call(Delete(key, response_id))

    async def recall(
        self, key: str, previous: str | None, items: list[Item], limit: int = MAX_BODY_BYTES
    ) -> tuple[list[Item], int]:
        if not needs_recall(previous, items):
            return items, 0
        result = await self._call(Recall(key, previous, items, limit))
        return result.items, result.size

    async def _call(self, call: Call) -> Result:
        body = await asyncio.to_thread(msgspec.json.encode, call)
        async with self._coordinator.call("POST", STORE_PATH, io.BytesIO(body), {}) as reply:
            reply.raise_for_status()
            data = await reply.read()
        result = await asyncio.to_thread(msgspec.json.decode, data, type=Result)
        if result.error:
            raise ApiError(*result.error)
        return result


async def answer_call(store: ResponseStore, request: web.Request) -> web.Response:
    """Makes one call on the coordinator's store."""
    try:
        match await asyncio.to_thread(msgspec.json.Decoder(Call).decode, await request.content.read()):
            case Save(key, response, inputs):
                result = Result(saved=await store.save(key, response, inputs))
            case Get(key, response_id):
                result = Result(data=await store.get(key, response_id))
            case Inputs(key, response_id):
                result = Result(items=await store.inputs(key, response_id))
            case Delete(key, response_id):
                await store.delete(key, response_id)
                result = Result()
            case Recall(key, previous, items, limit):
                items, size = await store.recall(key, previous, items, limit)
                result = Result(items=items, size=size)
    except ApiError as error:
        result = Result(error=(error.status, error.code, error.message, error.param))
    return web.Response(body=await asyncio.to_thread(msgspec.json.encode, result))
