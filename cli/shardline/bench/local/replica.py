"""A replica whose rank 0 is this process. Its other ranks are child processes."""

import contextlib
import multiprocessing
import os
import re
import signal
import threading
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

from torch import Tensor

from shardline_kernels.group import Group, SharedMemory
from shardline_kernels.ops import Batch
from shardline_workers.errors import SetupError
from shardline_workers.links import spin_until_readable
from shardline_workers.runner import Runner
from shardline_workers.spec import ReplicaSpec


class LocalReplica:
    """A context manager, which loads the model as it is entered."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self.spec = spec
        self._followers: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start()
            on_failure.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for follower in self._followers:
            follower.kill()
            follower.join()
        for pipe in self._pipes:
            pipe.close()
        if self._followers and isinstance(error, ConnectionError | EOFError):
            raise SetupError("A rank ended in the middle of the benchmark. It may have run out of memory.") from error

    def forward(self, batch: Batch) -> Tensor:
        if self._pipes:
            data = batch.to_bytes()
            for pipe in self._pipes:
                pipe.send_bytes(data)
        return self.runner.forward(batch)

    @property
    def peak_bytes(self) -> int:
        """The sum of each rank's largest resident size so far."""
        pids = [os.getpid(), *(follower.pid for follower in self._followers)]
        status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(int(kilobytes) << 10 for kilobytes in re.findall(r"VmHWM:\s*(\d+)", status))

    def _start(self) -> None:
        spec, began = self.spec, time.perf_counter()
        with contextlib.closing(SharedMemory(spec.weights.tp)) as memory:
            group = self._spawn(memory.path) if spec.weights.tp > 1 else None
            self.runner = Runner(spec, group)
            self.weight_bytes = self.runner.weight_bytes
            for pipe in self._pipes:
                if isinstance(loaded := pipe.recv(), SetupError):
                    raise loaded
                self.weight_bytes += loaded
        self.runner.start()
        self.load_seconds = time.perf_counter() - began

    def _spawn(self, memory: str) -> Group:
        context = multiprocessing.get_context("spawn")
        for rank in range(1, self.spec.weights.tp):
            ours, theirs = context.Pipe()
            follower = context.Process(target=_follow, args=(self.spec, rank, memory, theirs), daemon=True)
            follower.start()
            theirs.close()
            self._followers.append(follower)
            self._pipes.append(ours)
        group = Group(memory, 0, self.spec.weights.tp, self.spec.spin)
        _abort_when_one_ends(self._followers, group)
        return group


def _follow(spec: ReplicaSpec, rank: int, memory: str, leader: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader ends it
    parent, group = multiprocessing.parent_process(), Group(memory, rank, spec.weights.tp, spec.spin)
    assert parent
    _abort_when_one_ends([parent], group)
    with contextlib.suppress(ConnectionError, EOFError):
        try:
            runner = Runner(spec, group)
        except SetupError as error:
            leader.send(error)
            return
        leader.send(runner.weight_bytes)
        runner.start()
        while True:
            if spec.spin:
                spin_until_readable(leader.fileno())
            runner.forward(Batch.from_bytes(leader.recv_bytes()))


def _abort_when_one_ends(peers: list[BaseProcess], group: Group) -> None:
    sentinels = [peer.sentinel for peer in peers]

    def watch() -> None:
        wait(sentinels)
        group.abort()

    threading.Thread(target=watch, daemon=True).start()
