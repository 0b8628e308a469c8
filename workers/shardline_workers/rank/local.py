"""Runs a whole replica on this machine without Ray. Run as a program, it is one of that replica's other ranks."""

import contextlib
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe, wait
from typing import Self, TypeVar

from torch import Tensor

from shardline_core.errors import SetupError
from shardline_kernels.gpu import local_gpu_ids, select_gpu
from shardline_kernels.ops import Batch, Group
from shardline_kernels.sampling import Sampler
from shardline_workers.checkpoints.loader import OnProgress
from shardline_workers.engine.model_runner import BaseRunner
from shardline_workers.engine.pooler import Pooler
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.rank.links import spin_until_readable
from shardline_workers.rank.rendezvous import Rendezvous, open_group
from shardline_workers.rank.runners import runner_class
from shardline_workers.vision.encoder import ImageEncoder

T = TypeVar("T")

HOST = "127.0.0.1"
RANK_ENDED = "A rank ended while the model was running. It may have run out of memory."


class LocalReplica:
    """Loads every rank's shard, and is an engine's `ModelRunner`. Rank 0 runs on the calling thread.

    On a CPU the other ranks are threads, unless `processes` asks for what a server has. On GPUs they are processes.
    """

    def __init__(self, spec: ReplicaSpec, processes: bool = False, on_progress: OnProgress = lambda *_: None) -> None:
        tp = spec.weights.tp
        in_process = 1 if processes or spec.weights.device == "cuda" else tp
        with contextlib.ExitStack() as stack:
            uri = stack.enter_context(contextlib.closing(Rendezvous(spec, HOST))).uri
            self._threads = ThreadPoolExecutor(tp)
            stack.callback(self._threads.shutdown, wait=False)  # garbage collection may call it on one of them
            self.followers = [
                stack.enter_context(contextlib.closing(FollowerProcess(spec, rank, uri)))
                for rank in range(in_process, tp)
            ]
            lifelines = [follower.lifeline for follower in self.followers]
            self.runners = [
                stack.enter_context(contextlib.closing(_load(spec, rank, uri, lifelines, on_progress)))
                for rank in range(in_process)
            ]
            self.weight_bytes = sum(runner.weight_bytes for runner in self.runners)
            self.weight_bytes += sum(follower.receive() for follower in self.followers)
            self._on_every_rank(BaseRunner.start)
            self.close = weakref.finalize(self, stack.pop_all().close)
        self.spec = self.runners[0].spec  # with the sizes that a GPU has measured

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
        return self._on_every_rank(lambda runner: runner.forward(batch))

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
        with their_pipe, their_lifeline:
            descriptors = their_pipe.fileno(), their_lifeline.fileno()
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        self.pipe.send((spec, rank, uri))

    def receive(self) -> int:
        """Waits for the size of the rank's weights, or raises its error."""
        try:
            message: int | SetupError = self.pipe.recv()
        except (EOFError, ConnectionError):
            raise SetupError(RANK_ENDED) from None
        if isinstance(message, SetupError):
            raise message
        return message

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.pipe.close()


def _load(spec: ReplicaSpec, rank: int, uri: str, lifelines: list[Connection], on_progress: OnProgress) -> BaseRunner:
    if spec.weights.device == "cuda":
        select_gpu(local_gpu_ids()[rank])
    if (group := open_group(spec, rank, uri, HOST)) and lifelines:
        threading.Thread(target=_abort_when_one_ends, args=[lifelines, group], daemon=True).start()
    return runner_class(spec)(spec, group, on_progress)


def _abort_when_one_ends(lifelines: list[Connection], group: Group) -> None:
    wait(lifelines)
    group.abort()


def _abort_on_failure(work: Callable[[BaseRunner], T], runner: BaseRunner) -> T:
    """Calls `work`. If it fails, the other ranks must not wait for this one."""
    try:
        return work(runner)
    except BaseException:
        if runner.group:
            runner.group.abort()
        raise


def _follow(leader: Connection, lifeline: Connection) -> None:
    """Loads a shard, and runs each batch that rank 0 sends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # rank 0 ends it
    spec, rank, uri = leader.recv()
    try:
        runner = _load(spec, rank, uri, [lifeline], lambda *_: None)
        leader.send(runner.weight_bytes)
        runner.start()
    except SetupError as error:
        leader.send(error)
        return
    while True:
        if spec.spin:
            spin_until_readable(leader.fileno())
        runner.forward(Batch.from_bytes(leader.recv_bytes()))


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, EOFError):
        _follow(*(Connection(int(descriptor)) for descriptor in sys.argv[1:]))
