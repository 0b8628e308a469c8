"""Joins a replica's TP ranks through torch.distributed: NCCL between GPUs, and gloo between emulated ones.

There is no default process group, because a rank holds two groups while its TP size changes.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.nn.functional import pad

from shardline_kernels.distributed.store import check_open, connect
from shardline_kernels.ops import PEER_TIMEOUT_SECONDS

ABORTED = "aborted"  # a key in the store
WATCH_SECONDS = 0.2
POLL_SECONDS = 0.001
STORE_SECONDS = 30.0
FREE_SECONDS = 10.0


class DistributedGroup:
    """A TP group whose collectives work between `join` and `leaving`. Making one touches neither network nor device.

    On a GPU collectives are queued on the current stream and return at once, so a graph can capture them. After an
    abort they give garbage, so whoever waits for the stream must then call `check`.
    """

    def __init__(
        self,
        store_path: str,
        rank: int,
        size: int,
        host: str,
        deterministic: bool,
        timeout: float = PEER_TIMEOUT_SECONDS,
    ) -> None:
        self.rank, self.rounds = rank, 0
        self._store_path, self._size, self._host = store_path, size, host
        self._deterministic, self._timeout = deterministic, timeout
        self._aborted = threading.Event()
        self._agreements = 0
        self._store: c10d.Store | None = None
        self._communicator: Communicator | None = None

    def join(self, device: torch.device) -> None:
        """Connects to the other ranks, which must all call it too."""
        self.check()
        with _as_connection_error():
            self._store = connect(self._store_path, STORE_SECONDS)
            self.min_over_ranks(0)  # making a communicator cannot be aborted, so it waits until every rank is here
            store, timeout = c10d.PrefixStore(str(self._agreements), self._store), timedelta(seconds=self._timeout)
            open_ = _open_nccl if device.type == "cuda" else _open_gloo
            self._communicator = Communicator(open_(store, self.rank, self._size, self._host, timeout))
            threading.Thread(target=self._watch, args=[self._store, self._communicator], daemon=True).start()
            self._sum(torch.zeros(1, device=device))  # torch starts NCCL at first use, and cannot in a capture

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Ends the communicator, whatever has become of the other ranks. `join` may follow.

        The body must destroy every graph that captured a collective. NCCL stops its kernels at once, which lets the
        body wait for the device, but frees nothing until those graphs are gone.
        """
        communicator, self._communicator, self._store = self._communicator, None, None
        if communicator:
            communicator.end()
        yield
        if communicator:
            communicator.freed.wait(FREE_SECONDS)

    def abort(self) -> None:
        if not self._aborted.is_set():
            self._break()
            threading.Thread(target=_announce_abort, args=[self._store_path, self._store]).start()

    def check(self) -> None:
        if self._aborted.is_set():
            raise ConnectionError("the group was aborted")

    def min_over_ranks(self, value: int) -> int:
        """Returns the minimum of the ranks' values. It goes through the store, so it does not involve the device."""
        assert self._store
        self._agreements += 1
        keys = [f"least/{self._agreements}/{rank}" for rank in range(self._size)]
        deadline = time.monotonic() + self._timeout
        with _as_connection_error():
            check_open(self._store_path)
            self._store.set(keys[self.rank], str(value))
            for rank, key in enumerate(keys):
                while not self._has(self._store, key):
                    if self._has(self._store, ABORTED):
                        self._break()
                    self.check()
                    if time.monotonic() > deadline:
                        raise ConnectionError(f"rank {rank} did not reach the others within {self._timeout:g} s")
                    time.sleep(POLL_SECONDS)
            return min(int(self._store.get(key)) for key in keys)

    def all_reduce(self, x: Tensor) -> None:
        if not x.numel():
            return
        if not self._deterministic:  # NCCL's order depends on where in the batch a row lies
            self._sum(x)
            return
        first, *others = self._all_gather(x)
        total = first.float()
        for other in others:
            total += other
        x.copy_(total)

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        if not len(x):
            return x.new_empty(0, sum(widths))
        parts = self._all_gather(pad(x, (0, max(widths) - x.shape[1])) if x.shape[1] < max(widths) else x)
        if self.rank:
            return x[:, :0]
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's."""
        self._run("broadcast", c10d.BroadcastOptions(), [x])

    def _sum(self, x: Tensor) -> None:
        self._run("allreduce", c10d.AllreduceOptions(), [x])

    def _all_gather(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = x.new_empty(self._size, *x.shape)
        self._run("_allgather_base", c10d.AllgatherOptions(), parts.view(-1), x.reshape(-1))
        return parts.unbind()

    def _run(self, collective: str, options: Any, *tensors: object) -> None:
        backend = self._communicator.backend if self._communicator else None
        self.check()
        assert backend is not None, "the group has not been joined"
        self.rounds += 1
        options.asyncOp = False  # NCCL then uses the current stream, and returns no work to wait for
        with _as_connection_error():
            if (work := getattr(backend, collective)(*tensors, options)) is not None:
                # gloo runs on the host, and cannot be aborted.
                while isinstance(backend, c10d.ProcessGroupGloo) and not work.is_completed():
                    self.check()
                    time.sleep(POLL_SECONDS)
                work.wait()

    def _watch(self, store: c10d.Store, communicator: "Communicator") -> None:
        """Ends the communicator once a peer aborts or rank 0 is gone, which a rank inside NCCL would not notice."""
        with contextlib.suppress(RuntimeError):
            while not communicator.ended.wait(WATCH_SECONDS) and not self._has(store, ABORTED):
                pass
        if not communicator.ended.is_set():
            self._break()

    def _has(self, store: c10d.Store, key: str) -> bool:
        check_open(self._store_path)
        return store.check([key])

    def _break(self) -> None:
        self._aborted.set()
        if communicator := self._communicator:
            communicator.end()


class Communicator:
    """Ends a process group on a thread of its own, since both aborting and destroying one may block."""

    def __init__(self, backend: c10d.Backend) -> None:
        self.backend: c10d.Backend | None = backend
        self.ended, self.freed = threading.Event(), threading.Event()
        self._once = threading.Lock()

    def end(self) -> None:
        if self._once.acquire(blocking=False):
            self.ended.set()
            threading.Thread(target=self._free, daemon=True).start()

    def _free(self) -> None:
        assert self.backend is not None
        self.backend.abort()  # shutdown would wait for every rank
        self.backend = None
        self.freed.set()


def _announce_abort(store_path: str, store: c10d.Store | None) -> None:
    with contextlib.suppress(RuntimeError):  # the store is gone, which tells the others as much
        check_open(store_path)
        (store or connect(store_path, 1.0)).set(ABORTED, "")


def _open_nccl(store: c10d.Store, rank: int, size: int, host: str, timeout: timedelta) -> c10d.Backend:
    if host.startswith("127.") or host in ("::1", "localhost"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL would listen on any other interface first
    # NCCL would connect each algorithm at the first batch of its size: in a request, and with memory left for KV.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    options = c10d.ProcessGroupNCCL.Options()
    # torch's NCCL watchdog does not time a graph replay, so --step-timeout is what ends a hung replica.
    options._timeout = timeout
    return c10d.ProcessGroupNCCL(store, rank, size, options)


def _open_gloo(store: c10d.Store, rank: int, size: int, host: str, timeout: timedelta) -> c10d.Backend:
    gloo: Any = c10d.ProcessGroupGloo  # its stubs are out of date
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=host)], timeout
    backend: c10d.Backend = gloo(store, rank, size, options)
    return backend


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo and NCCL raise nothing narrower
        raise ConnectionError(f"lost the other ranks: {' '.join(str(error).split())}") from error
