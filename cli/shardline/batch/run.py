"""Runs `shardline batch`. A first pass over the input counts what is left to do, and a second one does it."""

import asyncio
import contextlib
import itertools
import logging
import signal
import time
from collections.abc import Iterator, Sequence
from hashlib import blake2b

import uvloop

from shardline.batch.output import Output, open_output
from shardline.batch.progress import Progress
from shardline.batch.remote import http_backend
from shardline.batch.settings import BatchSettings
from shardline.batch.source import opener
from shardline.commands.progress import Bars
from shardline_core.errors import SetupError, quote, without_secrets
from shardline_core.settings import ServeSettings
from shardline_router.protocols.batches.lines import GENERATING, Line, Result, read_lines, result_of
from shardline_router.protocols.batches.runner import Backend, Runner

log = logging.getLogger("shardline")

TICK_SECONDS = 0.25
CHECKPOINT_SECONDS, LONGEST_CHECKPOINT_SECONDS = 5, 60


def run_batch(source: str, target: str, settings: BatchSettings, local: ServeSettings | None) -> None:
    with opener(source) as open_input, contextlib.closing(open_output(target)) as output, Bars() as bars:
        bars.show_stage("Reading the lines", 0, 0)
        output.read_earlier()
        total = done = requests = 0
        for line in read_lines(open_input()):
            total, done = total + 1, done + (kept := output.keep(line.id, not settings.retry_errors))
            requests += not (kept or line.error)
        bars.show({})
        if not total:
            raise SetupError(f"{without_secrets(source)} has no lines.")
        if local:
            _check_model(output, local)
        job = _Job(output, Progress(bars, total, done, output.drop_the_rest()), settings)
        if done:
            log.info("%s already has %s", output.what, job.progress.counts)
        lines = (_completed(line, settings) for line in read_lines(open_input()) if not output.has(line.id))
        began = time.monotonic()
        try:
            if not requests:
                for line in lines:
                    assert line.error, "only bad lines are left"
                    job.write(result_of(line, line.error))
            else:
                job.run(lines, local)
        except BaseException:
            with contextlib.suppress(SetupError):
                output.checkpoint()
            raise
        finally:
            bars.show({})
        output.finish()
    if job.progress.failed == total:
        raise SetupError(f"Every line failed, as {output.what} says. Once that is mended, add --retry-errors.")
    log.info("Done in %.1f s: %s in %s", time.monotonic() - began, job.progress.counts, output.what)


class _Job:
    """Runs the lines that are left, and meanwhile shows progress and makes checkpoints."""

    def __init__(self, output: Output, progress: Progress, settings: BatchSettings) -> None:
        self._output, self.progress, self._settings = output, progress, settings

    def write(self, result: Result) -> None:
        self._output.write(result.data)
        self.progress.add(result)

    def run(self, lines: Iterator[Line], local: ServeSettings | None) -> None:
        async def on_server() -> None:
            async with http_backend(self._settings) as backend:
                await self._run(backend, lines)

        async def in_process() -> None:
            async with model.serve(self._settings.concurrency or 0) as (backend, engine):
                await self._run(backend, lines, [engine])

        if local:
            from shardline.batch.local import LocalModel  # it imports torch

            model = LocalModel(local)
        uvloop.run(in_process() if local else on_server())

    async def _run(self, backend: Backend, lines: Iterator[Line], watched: Sequence[asyncio.Task[None]] = ()) -> None:
        running = asyncio.create_task(Runner(backend, self.write, self._settings.window).run(lines))
        own = [
            running,
            *map(asyncio.create_task, [self._show_progress(), self._make_checkpoints(), _stop_on_sigterm()]),
        ]
        try:
            for task in (await asyncio.wait([*own, *watched], return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            for task in own:
                task.cancel()
            await asyncio.gather(*own, return_exceptions=True)

    async def _show_progress(self) -> None:
        while True:
            self.progress.show()
            await asyncio.sleep(TICK_SECONDS)

    async def _make_checkpoints(self) -> None:
        """Makes them further apart as the run goes on, since on S3 each is an object that a later run must read."""
        for count in itertools.count():
            await asyncio.sleep(min(CHECKPOINT_SECONDS * (1 + count / 20), LONGEST_CHECKPOINT_SECONDS))
            await asyncio.to_thread(self._output.checkpoint)


async def _stop_on_sigterm() -> None:
    """Makes the run end with a checkpoint, as it does on Ctrl-C."""
    (loop := asyncio.get_running_loop()).add_signal_handler(signal.SIGTERM, (signalled := asyncio.Event()).set)
    try:
        await signalled.wait()
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
    raise SetupError("The run was told to stop. Run this again to go on.")


def _check_model(output: Output, settings: ServeSettings) -> None:
    """Keeps the answers of two models out of one file."""
    adapters = [each.partition("=")[0].strip() for each in (settings.adapters or "").split(",")]
    for name in output.models - {*settings.model_names, *adapters}:
        raise SetupError(
            f"{output.what} has answers of the model {quote(name)}. Name another output, or if this is the same model, "
            "add that name with --served-model-name."
        )


def _completed(line: Line, settings: BatchSettings) -> Line:
    """Gives a line its defaults. Its seed comes from the line, so neither order nor a restart changes its answer."""
    if settings.url and settings.model and not line.body.get("model"):
        line.body["model"] = settings.model
    if line.url in GENERATING and line.body.get("seed") is None:
        line.body["seed"] = int.from_bytes(blake2b(f"{settings.seed} {line.id}".encode(), digest_size=6).digest())
    return line
