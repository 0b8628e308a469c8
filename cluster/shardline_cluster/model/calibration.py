"""Turns uncalibrated weights into calibrated ones, from the cache or by doing the work, before any rank loads them.

The ranks then read the cached save in place of the source, so all of them hold the same bits, now and after a restart.
"""

import logging
import math
import os
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import psutil
import torch
from msgspec.structs import replace

from shardline_cluster.model.calibration_text import CalibrationText, openings
from shardline_cluster.model.resolve import Model
from shardline_cluster.sizing.nodes import size_cache
from shardline_core.errors import SetupError
from shardline_core.messages import Sampling, Submit
from shardline_core.storage.pool import Pool
from shardline_core.storage.stores import STOP
from shardline_core.tokenizer.tokenizer import Tokenizer
from shardline_workers.checkpoints.calibration.cache import CacheEntry, CalibrationCache
from shardline_workers.checkpoints.calibration.walk import calibrate_into
from shardline_workers.checkpoints.loader import OnProgress, Progress
from shardline_workers.checkpoints.saves.target import abandon_save, finish_save
from shardline_workers.checkpoints.schemes import parse_scheme
from shardline_workers.checkpoints.weights import Weights
from shardline_workers.engine.engine import Engine
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.rank.local import LocalReplica

log = logging.getLogger("shardline")

TOKENS = {256: 1024, 2047: 8192, math.inf: 16384}  # to calibrate on, by the largest hidden size that takes so many
WRITTEN_TOKENS, READ_TOKENS = 256, 512  # the longest sequence that the model writes, and that a file gives
LOG_SECONDS = 10.0
BACKGROUND_NICENESS = 10


def calibrated_weights(
    model: Model,
    tokenizer: Tokenizer,
    text: CalibrationText,
    cache: CalibrationCache,
    on_progress: OnProgress | None = None,
    background: bool = False,
) -> Weights:
    """Returns the model's weights, calibrated. In the `background`, it leaves the cores to any rank that wants them."""
    weights = model.weights
    entry = cache.entry(weights, text.digest(model.files))
    if found := entry.find():
        log.info("Using the calibration in %s", entry.location.describe())
    else:
        log.info("Calibrating, which is done once. The result goes in %s", entry.location.describe())
        job, threads = Calibration(model, tokenizer, text, entry, background), torch.get_num_threads()
        try:
            found = job.run(on_progress or _logged_progress())
        finally:
            torch.set_num_threads(threads)
    cache.trim(entry)
    return replace(weights, source=found.source, scheme=found.scheme)


class Calibration:
    """Does the work on threads of its own, while the caller's reports progress and stays free to be interrupted."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer, text: CalibrationText, entry: CacheEntry, background: bool
    ) -> None:
        self._weights = replace(model.weights, tp=1, pp=1, device="cpu", kv_dtype="auto")
        self._files, self._tokenizer, self._text, self._entry = model.files, tokenizer, text, entry
        self._background, self._threads = background, len(os.sched_getaffinity(0))
        self._progress = Progress(lambda *_: None, "calibrating")
        self._stop = threading.Event()

    def run(self, on_progress: OnProgress) -> Weights:
        cancelled = STOP.get() or threading.Event()

        def tick() -> None:
            if cancelled.is_set():
                raise CancelledError
            on_progress(self._progress.stage, self._progress.done, self._progress.total)

        with Pool(1, tick) as pool:
            self._stop = pool.stop
            return pool.run(self._work)

    def _work(self) -> Weights:
        if self._background:
            os.nice(BACKGROUND_NICENESS)  # on Linux, this holds for the calling thread and those that it starts
        request = self._entry.begin()
        try:
            sequences = self._sequences()
            torch.set_num_threads(1)  # torch's own threads would sum in an order that depends on their number
            with ThreadPoolExecutor(self._threads, "calibration", torch.set_num_threads, (1,)) as workers:
                try:
                    record, scheme = calibrate_into(request, self._weights, sequences, workers.map, self._enter)
                finally:
                    workers.shutdown(cancel_futures=True)
            finish_save(request, replace(self._weights, scheme=scheme), self._files, [record])
        except BaseException as error:
            abandon_save(request)
            if not (isinstance(error, SetupError) and self._entry.find()):  # another server may have finished first
                raise
        if not (found := self._entry.find(verify=False)):
            raise SetupError(f"{self._entry.location.describe()} was removed as soon as it was written. Try again.")
        return found

    def _enter(self, stage: str, done: int, total: int) -> None:
        if self._stop.is_set():
            raise CancelledError
        self._progress.enter(stage, done, total)

    def _sequences(self) -> list[list[int]]:
        model = self._weights.architecture
        tokens = next(count for widest, count in TOKENS.items() if model.hidden <= widest)
        if self._text.pieces:
            found = self._text.sequences(self._tokenizer, tokens, min(READ_TOKENS, model.max_positions))
        else:
            found = self._written(tokens, min(WRITTEN_TOKENS, model.max_positions))
        return [[token % model.vocab_size for token in sequence] for sequence in found]

    def _written(self, tokens: int, length: int) -> list[list[int]]:
        """Has the model, in plain int4, go on from the openings. The CPU's kernels make that repeatable."""
        blind, starts = replace(self._weights.architecture, vision=None), openings(self._tokenizer)
        weights = replace(self._weights, architecture=blind, scheme=parse_scheme("int4-32"))
        try:
            kv_tokens, _ = size_cache(weights, psutil.virtual_memory().available, None, length)
        except SetupError:
            raise SetupError(
                f"--calibrate auto needs {weights.estimated_bytes / 1e9:,.1f} GB of this node's memory for the model "
                "to write its text in int4, and less is free. Name a text or JSONL file instead."
            ) from None
        split, size = weights.cache_split(length), weights.architecture.vocab_size
        spec = ReplicaSpec(
            weights=weights, kv_cache_tokens=kv_tokens, max_model_len=length, cache_split=split, threads=self._threads
        )
        prompts = (starts[number % len(starts)][: length // 2 or 1] for number in range(-(-tokens // length)))
        sequences = [[token % size for token in prompt] for prompt in prompts]
        with LocalReplica(spec, on_progress=self._enter) as replica:
            engine = Engine(spec, replica)
            for number, prompt in enumerate(sequences):
                engine.handle(Submit(number, list(prompt), Sampling(max_tokens=length - len(prompt), seed=number)))
            while not engine.idle:
                self._enter("writing calibration text", sum(map(len, sequences)), length * len(sequences))
                for output in engine.step().outputs:
                    sequences[output.id] += output.tokens
        return sequences


def _logged_progress() -> OnProgress:
    last = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= LOG_SECONDS:
            last = time.monotonic()
            log.info("%s: %d%%", stage.capitalize(), 100 * done // max(total, 1))

    return report
