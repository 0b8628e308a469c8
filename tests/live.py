"""Puts an engine in this process behind a scripted replica's socket, so that a router serves a real model."""

import asyncio
from contextlib import contextmanager

from shardline_core import wire


@contextmanager
def running(scripted, local, until=lambda report: False):
    """The replica's connection breaks at the first report for which `until` holds."""

    async def serve():
        while True:
            while local.engine.idle or not scripted.commands.empty():
                local.engine.handle(await scripted.commands.get())
            if until(report := local.engine.step()):
                scripted.server.close()
                scripted.writer.close()
                return
            scripted.writer.write(wire.encode(report))
            await asyncio.sleep(0)

    task = asyncio.create_task(serve())
    try:
        yield
    finally:
        if task.done():
            task.result()
        task.cancel()
