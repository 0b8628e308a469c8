"""Runs a whole replica on this machine without Ray. Run as a program, it is one of that replica's other ranks."""

import contextlib
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Self, TypeVar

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
from shardline_workers.rank.shards import aborting_on_failure
from shardline_workers.vision.encoder import ImageEncoder

T = TypeVar("T")

CALL = b""  # in place of a batch, it tells a follower that a method of its shard comes next
RANK_ENDED = "A rank ended while the model was running. It may have run out of memory."


class LocalReplica:
    """Loads every rank's shard, and is an engine's `ModelRunner`. Rank 0 runs on the calling thread.

    On a CPU the other ranks are threads, unless `processes` asks for what a server has. On GPUs they are processes.
    """

    def __init__(self, spec: ReplicaSpec, processes: bool = False, on_progress: OnProgress = lambda *_: None) -> None:
        tp = spec.weights.tp
        in_process = 1 if processes or spec.weights.device == "cuda" else tp
        with contextlib.ExitStack() as stack:
            self._rendezvous = rendezvous = [Rendezvous(spec, HOST)]  # the running group's, then a staged one's
            stack.callback(lambda: rendezvous[0].close())
            uri = rendezvous[0].uri
            self._threads = ThreadPoolExecutor(tp)
            stack.callback(self._threads.shutdown, wait=False)  # garbage collection may call it on one of them
            self.followers = [
                stack.enter_context(contextlib.closing(FollowerProcess(spec, rank, uri)))
                for rank in range(in_process, tp)
            ]
            lifelines = [follower.lifeline for follower in self.followers]
            self._shards = [
                stack.enter_context(contextlib.closing(LocalShard(spec, rank, uri, lifelines, on_progress)))
                for rank in range(in_process)
            ]
            self.weight_bytes = sum(runner.weight_bytes for runner in self.runners)
            self.weight_bytes += sum(follower.receive() for follower in self.followers)
            self._on_every_rank(BaseRunner.start)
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

    def forward(self, batch: Batch) -> Tensor:
        data = batch.to_bytes() if self.followers else b""
        for follower in self.followers:
            with contextlib.suppress(ConnectionError):  # the pass itself fails if a rank has ended
                follower.pipe.send_bytes(data)
        return self._on_every_rank(lambda runner: runner.step(batch))

    def copier(self) -> GroupCopier:
        """Makes what copies blocks to and from the running shards, for `Engine.connect`."""
        own, *others = filter(None, (shard.copier() for shard in self._shards))
        return GroupCopier(own, [*others, *(RemoteCopier(follower.copies) for follower in self.followers)])

    @contextlib.contextmanager
    def staging(self, spec: ReplicaSpec) -> Iterator[None]:
        """Loads other weights at the same TP size, for `swap`. When the block ends, those that do not run are freed."""
        group = self.runners[0].group
        self._rendezvous.append(staged := Rendezvous(spec, HOST))
        try:
            self._call_shards(partial(LocalShard.stage, spec=spec, uri=staged.uri))
            yield
        finally:
            self._call_shards(LocalShard.discard)
            self._rendezvous.pop(1 if self.runners[0].group is group else 0).close()

    def swap(self) -> None:
        """Runs the staged weights, or else raises and runs the old ones. Either way it needs a new engine."""
        try:
            self._call_shards(LocalShard.swap)
        except SetupError:
            self._call_shards(LocalShard.swap)
            raise

    def _call_shards(self, method: Callable[[LocalShard], None]) -> None:
        """Calls `method` on every rank at once, waits for all of them, and raises the fault that came first."""
        for follower in self.followers:
            with contextlib.suppress(ConnectionError):  # `receive` reports it
                follower.pipe.send_bytes(CALL)
                follower.pipe.send(method)
        waits: list[Callable[[], object]] = [partial(method, self._shards[0])]
        waits += [self._threads.submit(method, shard).result for shard in self._shards[1:]]
        faults: list[Exception] = []
        for each in [*waits, *(follower.receive for follower in self.followers)]:
            try:
                each()
            except Exception as fault:
                faults.append(fault)
        if faults:
            raise min(faults, key=lambda fault: isinstance(fault, ConnectionError))

    def _on_every_rank(self, work: Callable[[BaseRunner], T]) -> T:
        """Calls `work` on this process's ranks at once. Returns rank 0's result, or raises the first rank's fault."""
        others = [self._threads.submit(_abort_on_failure, work, runner) for runner in self.runners[1:]]
        try:
            result = _abort_on_failure(work, self.runners[0])
        except ConnectionError as error:
            for cause in (other.exception() for other in others):
                if cause and not isinstance(cause, ConnectionError):
                    raise cause from None
            for follower in self.followers:
                if follower.pipe.poll():
                    follower.receive()
            raise SetupError(RANK_ENDED) from error
        for other in others:
            other.result()
        return result


class FollowerProcess:
    """Starts a rank in a child process. multiprocessing would run the caller's main script again in it."""

    def __init__(self, spec: ReplicaSpec, rank: int, uri: str) -> None:
        # Nothing is sent over the lifeline, so it becomes readable when the other process ends.
        (self.pipe, their_pipe), (self.lifeline, their_lifeline) = Pipe(), Pipe()
        copies, their_copies = socket.socketpair()
        self.copies = Channel(copies)
        with their_pipe, their_lifeline, their_copies:
            descriptors = their_pipe.fileno(), their_lifeline.fileno(), their_copies.fileno()
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self.pipe.send((spec, rank, uri))

    def receive(self) -> int:
        """Waits for the size of the rank's weights or for the end of a call, or raises its error."""
        try:
            message: int | Exception = self.pipe.recv()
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


def _abort_on_failure(work: Callable[[BaseRunner], T], runner: BaseRunner) -> T:
    """Calls `work`. If it fails, the other ranks must not wait for this one."""
    with aborting_on_failure(runner):
        return work(runner)


def _follow(leader: Connection, lifeline: Connection, copies: Channel) -> None:
    """Loads a shard, and runs each batch that rank 0 sends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 ends it
    spec, rank, uri = leader.recv()
    try:
        shard = LocalShard(spec, rank, uri, [lifeline], lambda *_: None)
        leader.send(shard.runner.weight_bytes)
        shard.runner.start()
    except SetupError as error:
        leader.send(error)
        return
    threading.Thread(target=serve_copies, args=[copies, shard], daemon=True).start()
    while True:
        if spec.spin:
            spin_until_readable(leader.fileno())
        if (data := leader.recv_bytes()) != CALL:
            shard.runner.step(Batch.from_bytes(data))
            continue
        try:
            leader.recv()(shard)
            leader.send(0)
        except (SetupError, ConnectionError) as error:
            leader.send(error)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, EOFError):
        pipe, lifeline, copies = map(int, sys.argv[1:])
        _follow(Connection(pipe), Connection(lifeline), Channel(socket.socket(fileno=copies)))
