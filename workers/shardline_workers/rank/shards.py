"""Stages, swaps and discards a rank's shards, which is how weights change while a replica serves."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.hashing import BLOCK_TOKENS
from shardline_core.wire import Address
from shardline_workers.checkpoints.host_memory import PeakMemory, available_bytes, private_bytes, trim_heap
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.engine.model_runner import BaseRunner, Runner
from shardline_workers.engine.tiers.copier import RankCopier
from shardline_workers.lora.adapter import Adapter
from shardline_workers.rank.numa import NumaBinding
from shardline_workers.rank.rendezvous import connect_to_stage, listen_to_stage, open_group
from shardline_workers.rank.rpc import Held, MemoryUse, ShardStatus, Staged, StageShard
from shardline_workers.rank.runners import runner_class

PROGRESS_SECONDS = 0.2


class Job:
    """Lets a call that runs in the background report its progress, and notice that it was aborted."""

    def __init__(self, report: OnProgress) -> None:
        self._report = report
        self._reported = 0.0
        self.aborted, self.ended = threading.Event(), threading.Event()

    def on_progress(self, stage: str, done: int, total: int) -> None:
        if self.aborted.is_set():
            raise CancelledError
        if done == total or time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            self._report(stage, done, total)


class Shards:
    """Holds a shard for each epoch. The current one takes new sequences, and others may run on to finish theirs.

    `stage`, `start` and `fetch_adapter` run on background threads. The other methods run between two steps.
    """

    def __init__(self, rank: int, host: str) -> None:
        self._rank = rank
        self._host = host
        self._lock = threading.Lock()
        self._numa = NumaBinding()
        self._held: dict[int, BaseRunner] = {}
        self._staged_as = WeakKeyDictionary[BaseRunner, int]()  # the epoch of each one's TP group
        self.orders = WeakKeyDictionary[BaseRunner, Sequence[int]]()  # the ranks that hold each one's shards
        self._starting: set[BaseRunner] = set()
        self.running: dict[int, BaseRunner] = {}  # those that have been started, and so have a KV cache
        self.current: BaseRunner | None = None

    @property
    def ranks_in_use(self) -> int:
        return max((runner.spec.weights.ranks for runner in list(self.running.values())), default=0)

    @property
    def group_epochs(self) -> set[int]:
        """Lists the epochs whose rendezvous is in use. A shard that takes new weights in place keeps its group."""
        return {self._staged_as[runner] for runner in list(self._held.values())}

    @property
    def _threads(self) -> int:
        return max((runner.spec.threads for runner in list(self._held.values())), default=0)

    def copier(self, epoch: int) -> RankCopier | None:
        runner = self.running.get(epoch)
        return runner.copier if runner else None

    def require_current(self) -> BaseRunner:
        if self.current is None:
            raise SetupError("it holds no weights")
        return self.current

    def require_native(self) -> Runner:
        """Returns the current runner, for a call that reads or changes its layers."""
        runner = self.require_current()
        runner.spec.weights.architecture.require_native("be saved, give a checksum or take LoRA adapters")
        assert isinstance(runner, Runner)
        return runner

    def stage(self, order: StageShard, job: Job) -> Staged:
        """Loads a shard without starting it, and measures the time and the memory that this takes."""
        read, began = 0, time.perf_counter()

        def on_progress(stage: str, done: int, total: int) -> None:
            nonlocal read
            read = done if stage == "loading" else read
            job.on_progress(stage, done, total)

        weights = order.spec.weights
        ranks = order.order or range(weights.ranks)
        shard = weights.shard(number := ranks.index(self._rank))
        if weights.device == "cpu":
            self._numa.bind(max(order.spec.threads, self._threads), weights.rank_bytes(number))
        with PeakMemory() as peak:
            group = open_group(order.spec, shard.rank, order.rendezvous_uris[number // weights.tp], self._host)
            runner = runner_class(order.spec)(order.spec, group, on_progress, not order.direct, shard.stage)
        seconds = time.perf_counter() - began
        in_place = bool(self.current and self.current.may_exchange(runner))
        if not (order.direct or in_place):
            runner.precompile(1, job.on_progress)  # on one thread, since the steps need the GIL too
        with self._lock:  # an abort comes before its `discard`, so nothing is staged after that
            if job.aborted.is_set():
                runner.close()
                raise CancelledError
            self._held[order.epoch], self._staged_as[runner], self.orders[runner] = runner, order.epoch, ranks
        trim_heap()
        growth = peak.bytes - peak.before
        return Staged(self.status(), read, seconds, peak.bytes, growth, runner.unusable_adapters, in_place)

    def listen(self, epoch: int) -> Address | None:
        return listen_to_stage(self._held[epoch], self._host)

    def connect(self, epoch: int, addresses: Sequence[Address | None]) -> None:
        connect_to_stage(self._held[epoch], addresses)

    def swap(self, epoch: int | None, overlap: bool = False) -> None:
        """Makes a shard current, even if it raises. Without `overlap`, the others first give up their devices."""
        if epoch is not None and not overlap and self._exchange(epoch):
            self.require_current().test_step()
            return
        self.current = None if epoch is None else self._held.get(epoch)
        with aborting_on_failure(self.current):
            for other in () if overlap else set(self.running) - {epoch}:
                self.running.pop(other).stop()
            if epoch is not None and self.current and epoch not in self.running:
                self.running[epoch] = self.current
                self.current.start()

    def _exchange(self, epoch: int) -> bool:
        """Has the one running shard take a staged epoch's weights in place, and give it its own, if it can."""
        if len(self.running) != 1 or epoch not in self._held:
            return False
        [(before, runner)], staged = self.running.items(), self._held[epoch]
        with aborting_on_failure(runner):
            if not runner.exchange(staged):
                return False
        with self._lock:
            self._held |= {epoch: runner, before: staged}
            self.running, self.current = {epoch: runner}, runner
        return True

    def start(self, epoch: int) -> None:
        """Starts a shard ahead of its swap. Its first step faults in a page for each KV head, which is slow."""
        with self._lock:
            self._starting.add(runner := self._held[epoch])
        try:
            with aborting_on_failure(runner):
                runner.start()
            with self._lock:
                if self._held.get(epoch) is runner:
                    self.running[epoch] = runner
        finally:
            with self._lock:
                self._starting.remove(runner)
                if self._held.get(epoch) is not runner:
                    runner.close()

    def discard(self, keep: frozenset[int]) -> None:
        """Frees the other epochs' shards. One that is starting is interrupted, and its own thread closes it."""
        with self._lock:
            for epoch in self._held.keys() - keep:
                self.running.pop(epoch, None)
                if (runner := self._held.pop(epoch)) not in self._starting:
                    runner.close()
                else:
                    runner.abort()
                del runner
        self._numa.resize(self._threads)
        trim_heap()

    def tune(self, threads: int, spin: bool) -> None:
        self.require_current().tune(threads, spin)
        self._numa.resize(self._threads)

    def fetch_adapter(self, adapter: Adapter, job: Job) -> None:
        runner = self.require_native()
        runner.fetch(adapter, job.on_progress, job.aborted)
        runner.unusable_adapters.pop(adapter.id, None)
        trim_heap()

    def abort(self) -> None:
        """Interrupts any collective that is waiting for another rank. Any thread may call it."""
        for runner in list(self.running.values()):
            runner.abort()

    def status(self) -> ShardStatus:
        held = sum(runner.weight_bytes for runner in list(self._held.values()))
        if (runner := self.current) is None:
            return ShardStatus(held)
        spec, name, unusable = runner.spec, runner.backend_name, dict(runner.unusable_adapters)
        tokens, windows = spec.context_tokens, spec.blocks.window * BLOCK_TOKENS
        status = ShardStatus(held, runner.device, name, spec.threads, tokens, runner.budget, unusable, windows)
        status = replace(status, stage=runner.shard.stage, layers=(runner.shard.layers[0], runner.shard.layers[-1]))
        return replace(status, in_place=self._held.get(self._staged_as[runner]) is not runner)

    def holdings(self) -> Held:
        with self._lock:
            current = next((epoch for epoch, runner in self._held.items() if runner is self.current), None)
            adapters = [adapter.id for adapter in self.current.spec.adapters] if self.current else []
            return Held(self.status(), list(self._held), list(self.running), current, adapters)

    def memory_use(self) -> MemoryUse:
        held = self.status().weight_bytes
        kv_bytes = sum(runner.kv_bytes for runner in list(self.running.values()))
        return MemoryUse(held, private_bytes(), available_bytes(), time.process_time(), kv_bytes)


@contextlib.contextmanager
def aborting_on_failure(runner: BaseRunner | None) -> Iterator[None]:
    """Keeps the other ranks from waiting for a shard that could not start."""
    try:
        yield
    except BaseException:
        if runner:
            runner.abort()
        raise
