"""Runs a whole replica on this machine without Ray. Run as a program, it is one of that replica's other ranks."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self, TypeVar

from torch import Tensor

from shardline_core.errors import SetupError
from shardline_kernels.ops import Batch
from shardline_kernels.sampling import Sampler
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.pooler import Pooler
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.engine.tiers.channel import Channel
from shardline_workers.engine.tiers.group import GroupCopier, RemoteCopier, serve_copies
from shardline_workers.rank.links import spin_until_readable
from shardline_workers.rank.local_shard import HOST, LocalShard
from shardline_workers.rank.rendezvous import Rendezvous
from shardline_workers.vision.encoder import ImageEncoder

T = TypeVar("T")

CALL = b""  # in place of a batch, it tells a follower that a method of its shard comes next
RANK_ENDED = "A rank ended while the model was running. It may have run out of memory."


class LocalReplica:
    """Loads every rank's shard, and is an engine's `ModelRunner`. Rank 0 runs on the calling thread.

    On a CPU the other ranks are threads, unless `processes` asks for what a server has. On GPUs they are processes.
    """

    def __init__(self, spec: ReplicaSpec, processes: bool = False, on_progress: OnProgress = lambda *_: None) -> None:
        ranks, self._tp = spec.weights.ranks, spec.weights.tp
        in_process = 1 if processes or spec.weights.device == "cuda" else ranks
        with contextlib.ExitStack() as stack:
            self._rendezvous = rendezvous = [_open_rendezvous(spec)]  # the running groups', then staged ones'
            stack.callback(lambda: _close(rendezvous[0]))
            uris = [each.uri for each in rendezvous[0]]
            self._threads = {rank: ThreadPoolExecutor(1) for rank in range(1, in_process)}
            for thread in self._threads.values():
                stack.callback(thread.shutdown, wait=False)  # garbage collection may call it on one of them
            self._fed: deque[list[Future[Tensor]]] = deque()  # each batch's passes in the earlier stages' threads
            self.followers = [
                stack.enter_context(contextlib.closing(FollowerProcess(spec, rank, uris)))
                for rank in range(in_process, ranks)
            ]
            lifelines = [follower.lifeline for follower in self.followers]
            self._shards = [
                stack.enter_context(contextlib.closing(LocalShard(spec, rank, uris, lifelines, on_progress)))
                for rank in range(in_process)
            ]
            stack.callback(_end_passes, self._shards, self._fed)
            self.weight_bytes = sum(runner.weight_bytes for runner in self.runners)
            self.weight_bytes += sum(follower.receive() for follower in self.followers)
            self._link_stages()
            self._call_shards(LocalShard.start)
            self.close = weakref.finalize(self, stack.pop_all().close)

    @property
    def runners(self) -> list[BaseRunner]:
        """Lists the runners of this process's ranks."""
        return [shard.runner for shard in self._shards]

    @property
    def spec(self) -> ReplicaSpec:
        """Gives the spec, with the sizes that a GPU has measured."""
        return self._shards[0].runner.spec

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def sampler(self) -> Sampler:
        return self.runners[0].sampler()

    def image_encoder(self) -> ImageEncoder:
        return self.runners[0].image_encoder()

    def pooler(self) -> Pooler:
        return self.runners[0].pooler()

    def feed(self, batch: Batch) -> None:
        self.runners[0].count_fed()
        self._fed.append(self._start_passes(batch, range(self._tp, self.spec.weights.ranks)))

    def await_stages(self) -> float:
        try:
            seconds = self.runners[0].await_stages()
        except ConnectionError as error:
            raise self._cause([]) or SetupError(RANK_ENDED) from error
        self._fed.popleft()
        return seconds

    def forward(self, batch: Batch) -> Tensor:
        others = self._start_passes(batch, range(1, self._tp))
        try:
            logits = self._shards[0].step(batch)
        except ConnectionError as error:
            raise self._cause(others) or SetupError(RANK_ENDED) from error
        for other in others:
            other.result()
        return logits

    def copier(self) -> GroupCopier:
        """Makes what copies blocks to and from the running shards, for `Engine.connect`."""
        own, *others = filter(None, (shard.copier() for shard in self._shards))
        return GroupCopier(own, [*others, *(RemoteCopier(follower.copies) for follower in self.followers)])

    @contextlib.contextmanager
    def staging(self, spec: ReplicaSpec) -> Iterator[None]:
        """Loads other weights with the same ranks, for `swap`. When the block ends, those that do not run are freed."""
        running = weakref.ref(self.runners[0])
        self._rendezvous.append(staged := _open_rendezvous(spec))
        try:
            self._call_shards(partial(LocalShard.stage, spec=spec, uris=[each.uri for each in staged]))
            self._link_stages()
            yield
        finally:
            self._call_shards(LocalShard.discard)
            _close(self._rendezvous.pop(1 if self.runners[0] is running() else 0))

    def swap(self) -> None:
        """Runs the staged weights, or else raises and runs the old ones. Either way it needs a new engine."""
        try:
            self._call_shards(LocalShard.swap)
        except SetupError:
            self._call_shards(LocalShard.swap)
            raise

    def _link_stages(self) -> None:
        if self.spec.weights.pp > 1:
            self._call_shards(partial(LocalShard.connect, addresses=self._call_shards(LocalShard.listen)))

    def _call_shards(self, method: Callable[[LocalShard], T]) -> list[T]:
        """Calls `method` on every rank at once, waits for all of them, and raises the fault that came first."""
        for follower in self.followers:
            with contextlib.suppress(ConnectionError):  # `receive` reports it
                follower.pipe.send_bytes(CALL)
                follower.pipe.send(method)
        waits: list[Callable[[], T]] = [partial(method, self._shards[0])]
        waits += [thread.submit(method, self._shards[rank]).result for rank, thread in self._threads.items()]
        results: list[T] = []
        faults: list[Exception] = []
        for each in [*waits, *(follower.receive for follower in self.followers)]:
            try:
                results.append(each())
            except Exception as fault:
                faults.append(fault)
        if faults:
            raise min(faults, key=lambda fault: isinstance(fault, ConnectionError))
        return results

    def _start_passes(self, batch: Batch, ranks: range) -> list[Future[Tensor]]:
        """Has some other ranks run a batch. It returns the passes of those that are threads."""
        if not self.followers:
            return [self._threads[rank].submit(self._shards[rank].step, batch) for rank in ranks]
        data = batch.to_bytes() if ranks else b""
        for rank in reversed(ranks):
            with contextlib.suppress(ConnectionError):  # the pass itself fails if a rank has ended
                self.followers[rank - 1].pipe.send_bytes(data)
        return []

    def _cause(self, others: list[Future[Tensor]]) -> BaseException | None:
        """Finds the fault for which rank 0 has lost another rank."""
        for runner in self.runners:
            runner.abort()
        for cause in (each.exception() for each in chain(others, *self._fed)):
            if cause and not isinstance(cause, ConnectionError):
                return cause
        return None


class FollowerProcess:
    """Starts a rank in a child process. multiprocessing would run the caller's main script again in it."""

    def __init__(self, spec: ReplicaSpec, rank: int, uris: list[str]) -> None:
        # Nothing is sent over the lifeline, so it becomes readable when the other process ends.
        (self.pipe, their_pipe), (self.lifeline, their_lifeline) = Pipe(), Pipe()
        copies, their_copies = socket.socketpair()
        self.copies = Channel(copies)
        with their_pipe, their_lifeline, their_copies:
            descriptors = their_pipe.fileno(), their_lifeline.fileno(), their_copies.fileno()
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self.pipe.send((spec, rank, uris))

    def receive(self) -> Any:
        """Waits for the size of the rank's weights or for the result of a call, or raises its error."""
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise SetupError(RANK_ENDED) from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()
        self.copies.close()


def _open_rendezvous(spec: ReplicaSpec) -> list[Rendezvous]:
    return [Rendezvous(spec, HOST) for _ in range(spec.weights.pp)]


def _close(rendezvous: list[Rendezvous]) -> None:
    for each in rendezvous:
        each.close()


def _end_passes(shards: list[LocalShard], fed: deque[list[Future[Tensor]]]) -> None:
    """Waits for the threads of a pipeline that was left with batches in flight, since its caches are freed next."""
    for shard in shards if fed else ():
        shard.runner.abort()
    wait([each for passes in fed for each in passes])


def _follow(leader: Connection, lifeline: Connection, copies: Channel) -> None:
    """Loads a shard, and runs each batch that rank 0 sends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 ends it
    spec, rank, uris = leader.recv()
    try:
        shard = LocalShard(spec, rank, uris, [lifeline], lambda *_: None)
        leader.send(shard.runner.weight_bytes)
    except SetupError as error:
        leader.send(error)
        return
    threading.Thread(target=serve_copies, args=[copies, shard], daemon=True).start()
    while True:
        if spec.spin:
            spin_until_readable(leader.fileno())
        if (data := leader.recv_bytes()) != CALL:
            shard.step(Batch.from_bytes(data))
            continue
        try:
            leader.send(leader.recv()(shard))
        except (SetupError, ConnectionError) as error:
            leader.send(error)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, EOFError):
        pipe, lifeline, copies = map(int, sys.argv[1:])
        _follow(Connection(pipe), Connection(lifeline), Channel(socket.socket(fileno=copies)))
