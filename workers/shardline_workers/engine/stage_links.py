"""Carries activations from a rank to the rank with the same place in the next pipeline stage."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import torch
from msgspec import Struct
from torch import Tensor

from shardline_kernels.cuda.device import Arrays, Device
from shardline_kernels.distributed.group import DistributedGroup
from shardline_workers.engine.tiers.channel import Channel
from shardline_workers.kv_cache.layout import Bytes
from shardline_workers.models.sharding import Shard


class Header(Struct, frozen=True, array_like=True):
    """Comes before a batch's activations, or alone when the stages agree on a value."""

    seconds: float = 0.0  # that the earlier stages have spent on the batch
    value: int = 0


class StageLinks:
    """Holds a rank's links to the stages before and after its own. A lost link raises ConnectionError.

    A thread reads all that arrives, so a sender never waits for a later stage's pass. On a GPU the activations go
    through pinned memory, and another thread sends them, so the next batch is queued meanwhile.
    """

    def __init__(self, shard: Shard, device: Device | None, peers: DistributedGroup | None) -> None:
        self._is_first, self._device, self._peers = shard.is_first, device, peers
        self._earlier: Channel | None = None
        self._later: Channel | None = None
        self._arrivals: SimpleQueue[tuple[Header, Bytes] | None] = SimpleQueue()  # None follows the last
        self._oldest: tuple[Header, Bytes] | None = None
        self._sender = ThreadPoolExecutor(1, "stage")
        self._closing = threading.Lock()
        self.resources = contextlib.ExitStack()  # is closed with the links
        self.waiting = False  # for the stage before
        self.batches = 0  # that it has received or sent

    def read_from(self, earlier: Channel) -> None:
        """Reads the link from the stage before, until it closes."""
        self._earlier = self.resources.enter_context(contextlib.closing(earlier))
        with contextlib.suppress(OSError):
            while True:
                self._arrivals.put(earlier.receive(Header))
        self._arrivals.put(None)

    def send_to(self, later: Channel) -> None:
        self._later = self.resources.enter_context(contextlib.closing(later))

    def peek(self) -> tuple[Header, Bytes]:
        """Waits for the oldest message from the stage before, and leaves it for `receive`."""
        if self._oldest is None:
            self.waiting = True
            self._oldest, self.waiting = self._arrivals.get(), False
        if self._oldest is None:
            self._arrivals.put(None)
            raise ConnectionError("lost its link to the stage before")
        return self._oldest

    def receive(self) -> tuple[Header, Bytes]:
        message, self._oldest = self.peek(), None
        self.batches += 1
        return message

    def send(self, activations: Tensor, began: float) -> None:
        """Sends a pass's result on. Had no stage waited, the first would have begun the batch at `began`."""
        self.batches += 1
        data = (
            activations.view(torch.uint8) if activations.numel() else torch.empty(activations.shape, dtype=torch.uint8)
        )
        if self._device:
            self._sender.submit(self._send_downloaded, self._device.download([data]), began)
        else:
            self._send(Header(time.perf_counter() - began), data.numpy())

    def min_over_stages(self, value: int) -> int:
        """Returns the least of the stages' values, which go to the last and back. No batch may be in flight."""
        if not self._is_first:
            value = min(value, self.receive()[0].value)
        with _as_connection_error():
            if self._later:
                self._sender.submit(self._later.send, Header(value=value)).result()  # behind any activations
                value = self._later.receive(Header)[0].value
            if self._earlier:
                self._earlier.send(Header(value=value))
        return value

    def close(self) -> None:
        """Breaks the links for good, which ends any wait on either side of them. Any thread may call it."""
        self._arrivals.put(None)
        with self._closing:
            self.resources.close()

    def _send_downloaded(self, wait: Callable[[], Arrays], began: float) -> None:
        try:
            [data] = wait()
            if self._peers:
                self._peers.check()  # or a broken group's garbage would be sampled
            self._send(Header(time.perf_counter() - began), data)
        except Exception:  # the next stage then fails, and the replica with it
            self.close()

    def _send(self, header: Header, data: Bytes) -> None:
        assert self._later
        with _as_connection_error():
            self._later.send(header, data)


@contextlib.contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConnectionError("lost its link to another stage") from error
