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

from shardline_kernels.gpu import local_gpu_ids, select_gpu
from shardline_kernels.group import Group
from shardline_kernels.ops import Batch
from shardline_workers.errors import SetupError
from shardline_workers.meeting import Meeting, open_group
from shardline_workers.rank.links import spin_until_readable
from shardline_workers.runner import Runner
from shardline_workers.spec import ReplicaSpec

HOST = "127.0.0.1"


class LocalReplica:
    """A context manager, which loads the model as it is entered."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self.spec = spec
        self._followers: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start()
            on_failure.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._cleanup.close()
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
        meeting = self._cleanup.enter_context(contextlib.closing(Meeting(spec, HOST)))
        self._spawn(meeting.place)
        self.runner = self._cleanup.enter_context(contextlib.closing(_load(spec, 0, meeting.place, self._followers)))
        self.weight_bytes = self.runner.weight_bytes
        for pipe in self._pipes:
            if isinstance(loaded := pipe.recv(), SetupError):
                raise loaded
            self.weight_bytes += loaded
        try:
            self.runner.start()
        except ConnectionError:
            for pipe in self._pipes:
                if pipe.poll():
                    raise pipe.recv() from None
            raise
        self.load_seconds = time.perf_counter() - began

    def _spawn(self, place: str) -> None:
        context = multiprocessing.get_context("spawn")
        for rank in range(1, self.spec.weights.tp):
            ours, theirs = context.Pipe()
            follower = context.Process(target=_follow, args=(self.spec, rank, place, theirs), daemon=True)
            follower.start()
            theirs.close()
            self._followers.append(follower)
            self._pipes.append(ours)


def _load(spec: ReplicaSpec, rank: int, place: str, peers: list[BaseProcess]) -> Runner:
    if spec.weights.device == "cuda":
        select_gpu(local_gpu_ids()[rank])
    if group := open_group(spec, rank, place, HOST):
        _abort_when_one_ends(peers, group)
    return Runner(spec, group)


def _follow(spec: ReplicaSpec, rank: int, place: str, leader: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader ends it
    parent = multiprocessing.parent_process()
    assert parent
    with contextlib.suppress(ConnectionError, EOFError):
        try:
            runner = _load(spec, rank, place, [parent])
            leader.send(runner.weight_bytes)
            runner.start()
        except SetupError as error:
            leader.send(error)
            return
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
