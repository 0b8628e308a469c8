"""Streams the updates that a holder keeps in shared memory to the ranks of other nodes, over HTTP."""

import asyncio
import secrets
import socket
import threading

from aiohttp import web
from yarl import URL

from shardline_core.storage.holds import held_file
from shardline_core.storage.location import Location


def serve_updates(host: str, port: int, authorization: str) -> Location:
    """Serves held files at /HOLD/NAME until this process ends, to those who send `authorization`."""

    async def send(request: web.Request) -> web.StreamResponse:
        if not secrets.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), expected):
            raise web.HTTPUnauthorized
        if not (file := held_file(request.match_info["hold"], request.match_info["name"])):
            raise web.HTTPNotFound
        return web.FileResponse(file)

    def run() -> None:
        web.run_app(
            app, sock=listener, handle_signals=False, print=None, access_log=None, loop=asyncio.new_event_loop()
        )

    app, expected = web.Application(), authorization.encode()
    app.router.add_get(r"/{hold:\w+/\w+}/{name:\d+}", send)
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    threading.Thread(target=run, daemon=True).start()
    return Location(
        str(URL.build(scheme="http", host=host, port=listener.getsockname()[1])), authorization=authorization
    )
