"""Handles /v1/files and /v1/batches."""

import asyncio
import contextlib
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from aiohttp import web

from shardline_core.errors import invalid, quote
from shardline_core.settings import ServeSettings
from shardline_router.fleet.shares import Shares
from shardline_router.frontend import Frontend
from shardline_router.limits import SMALL_BODY_BYTES
from shardline_router.metrics.trace import current_key
from shardline_router.protocols.batches.jobs import Jobs
from shardline_router.protocols.batches.lines import GENERATING, read_lines
from shardline_router.protocols.batches.schema import Batch, BatchBody, File
from shardline_router.protocols.batches.store import BatchStore, BatchTables, Paging, new_id, storage_full
from shardline_router.protocols.batches.uploads import receive
from shardline_router.protocols.body import parse_object, read_body
from shardline_router.protocols.database import state_dir
from shardline_router.protocols.replies import json_response
from shardline_router.protocols.responses.routes import ResponsesRoutes
from shardline_router.protocols.validation import validate

MAX_FILES_PAGE, MAX_BATCHES_PAGE = 10_000, 100
_BATCHES_PAGE = 20
_LINES_FOR_MODEL = 16


class BatchRoutes:
    """Serves each key's files and batches."""

    def __init__(self, frontend: Frontend, responses: ResponsesRoutes, settings: ServeSettings) -> None:
        self._frontend = frontend
        self._store = BatchStore(state_dir(settings))
        self._arriving = Shares()  # the bytes of uploads that are under way
        self.jobs = Jobs(frontend, responses, self._store)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/files", self._upload),
            web.get("/v1/files", self._list_files),
            web.get("/v1/files/{id}", self._get_file),
            web.get("/v1/files/{id}/content", self._download),
            web.delete("/v1/files/{id}", self._delete_file),
            web.post("/v1/batches", self._create),
            web.get("/v1/batches", self._list_batches),
            web.get("/v1/batches/{id}", self._get_batch),
            web.post("/v1/batches/{id}/cancel", self._cancel),
        ]

    def close(self) -> None:
        self._store.database.close()

    async def _upload(self, request: web.Request) -> web.Response:
        store, owner, file_id = self._store, self._owner(), new_id("file-")
        with self._frontend.limiter.admit(), contextlib.ExitStack() as on_failure:
            room, arrived = await store.call(BatchTables.room, owner), 0

            def count(size: int) -> None:
                nonlocal arrived
                self._arriving.add(owner, size)
                arrived += size
                if self._arriving.held[owner] > room:
                    raise storage_full()

            on_failure.callback(_discard, path := store.folder / file_id)
            try:
                upload = await receive(request, path, count, self._frontend.lenient)
            except ConnectionError:
                raise
            except OSError as error:
                raise store.database.unavailable(error) from None
            finally:
                self._arriving.add(owner, -arrived)
            keep = upload.fields.expires_after.seconds
            try:
                file = await store.call(BatchTables.add_file, owner, file_id, upload.filename, upload.size, keep)
            except asyncio.CancelledError:  # the transaction may still commit. If it does not, the file is swept
                on_failure.pop_all()
                raise
            on_failure.pop_all()
            return json_response(file)

    async def _list_files(self, request: web.Request) -> web.Response:
        paging, purpose = _paging(request, MAX_FILES_PAGE, MAX_FILES_PAGE), request.query.get("purpose", "")
        with self._frontend.limiter.admit():
            return _page(await self._store.call(BatchTables.files, self._owner(), purpose, paging), paging)

    async def _get_file(self, request: web.Request) -> web.Response:
        with self._frontend.limiter.admit():
            file, _ = await self._store.call(BatchTables.file, self._owner(), request.match_info["id"])
        return json_response(file)

    async def _download(self, request: web.Request) -> web.StreamResponse:
        with self._frontend.limiter.admit():
            _, path = await self._store.call(BatchTables.file, self._owner(), request.match_info["id"])
        headers = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
        return web.FileResponse(path, headers=headers)

    async def _delete_file(self, request: web.Request) -> web.Response:
        with self._frontend.limiter.admit():
            await self._store.call(BatchTables.delete_file, self._owner(), file_id := request.match_info["id"])
        return json_response({"id": file_id, "object": "file", "deleted": True})

    async def _create(self, request: web.Request) -> web.Response:
        frontend, owner = self._frontend, self._owner()
        with frontend.limiter.admit():
            body = validate(parse_object(await read_body(request, None, SMALL_BODY_BYTES)), BatchBody, frontend.lenient)
            file, path = await self._store.call(BatchTables.file, owner, body.input_file_id, "input_file_id")
            if file.purpose != "batch":
                raise invalid("input_file_id", f"The file's purpose must be batch; it is {file.purpose}.")
            model = await frontend.run(False, self._model_of, path, body.endpoint)
            batch = await self._store.call(BatchTables.add_batch, owner, current_key(), body, model)
        self.jobs.changed.set()
        return json_response(batch)

    def _model_of(self, path: Path, endpoint: str) -> str:
        """Names the first served model that the file's first lines ask for, or else the endpoint's default."""
        names = self._frontend.deployments.names
        with contextlib.suppress(OSError), path.open("rb") as file:
            for line in islice(read_lines(file, endpoint), _LINES_FOR_MODEL):
                if (name := line.body.get("model")) in names:
                    return str(name)
        task = "generate" if endpoint in GENERATING else "embed" if endpoint == "/v1/embeddings" else "rerank"
        return self._frontend.resolve(None, task)

    async def _list_batches(self, request: web.Request) -> web.Response:
        paging = _paging(request, _BATCHES_PAGE, MAX_BATCHES_PAGE)
        with self._frontend.limiter.admit():
            return _page(await self._store.call(BatchTables.batches, self._owner(), paging), paging)

    async def _get_batch(self, request: web.Request) -> web.Response:
        with self._frontend.limiter.admit():
            return json_response(await self._store.call(BatchTables.batch, self._owner(), request.match_info["id"]))

    async def _cancel(self, request: web.Request) -> web.Response:
        with self._frontend.limiter.admit():
            batch = await self._store.call(BatchTables.cancel, self._owner(), request.match_info["id"])
        self.jobs.changed.set()
        return json_response(batch)

    def _owner(self) -> str:
        return self._frontend.keyring.owner(current_key())


def _discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _paging(request: web.Request, usual: int, most: int) -> Paging:
    limit, order = request.query.get("limit", str(usual)), request.query.get("order", "desc")
    if not re.fullmatch("[0-9]{1,5}", limit) or not 1 <= int(limit) <= most:
        raise invalid("limit", f"limit must be from 1 to {most}; got {quote(limit)}.")
    if order not in ("asc", "desc"):
        raise invalid("order", f"order must be asc or desc; got {quote(order)}.")
    if not re.fullmatch("((file-|batch_)[0-9a-f]{32})?", after := request.query.get("after", "")):
        raise invalid("after", f"after must be the id of the last item of a page; got {quote(after)}.")
    return Paging(int(limit), after, order == "asc")


def _page(found: Sequence[File | Batch], paging: Paging) -> web.Response:
    page = found[: paging.limit]
    ends = {"first_id": page[0].id if page else None, "last_id": page[-1].id if page else None}
    return json_response({"object": "list", "data": page, **ends, "has_more": len(found) > len(page)})
