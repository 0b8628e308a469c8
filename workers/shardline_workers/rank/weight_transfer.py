"""Broadcasts a trainer's tensors to a server's host: by NCCL from a GPU, and by gloo from a CPU.

Run as a program, it is the receiver, which the router starts. That writes the tensors into shared memory, so the update
then goes on as one from a trainer on the server's own host does.
"""

import contextlib
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from itertools import count

import torch
from torch import Tensor

from shardline_core.errors import SetupError, first_line
from shardline_core.storage.memory_file import MemoryFile
from shardline_kernels.distributed.group import STORE_SECONDS, DistributedGroup
from shardline_kernels.distributed.store import ONE_MACHINE, RendezvousStore, connect
from shardline_workers.checkpoints.formats.tensor_stream import byte_runs, file_header
from shardline_workers.checkpoints.host_memory import require_room

PIECE_BYTES = 64 << 20  # the most that one broadcast carries, and so that the receiver takes of a GPU
POLL_SECONDS = 0.01
IDLE_SECONDS = 3600  # after which the receiver gives its GPU's memory back


class WeightSender:
    """Forms a group with the receiver whose store is at `store_path`, and keeps it for many updates."""

    def __init__(self, store_path: str, device: torch.device) -> None:
        self.store_path, self._device, self._updates = store_path, device, count()
        self._group = DistributedGroup(store_path, 0, 2, _own_address(store_path), deterministic=False)
        self.close = weakref.finalize(self, _leave, self._group)

    def send(self, tensors: Iterable[tuple[str, Tensor]]) -> str:
        """Sends what `float_tensors` gives, and returns the handle of the receiver's memory. An error closes it."""
        update = next(self._updates)
        try:
            with _on(self._device):
                if not update:
                    self._group.join(self._device)
                store = connect(self.store_path, STORE_SECONDS)
                store.set(f"begin/{update}", "")
                for name, tensor in tensors:
                    header = torch.frombuffer(bytearray(file_header(name, tensor)), dtype=torch.uint8)
                    for piece in header, *byte_runs(tensor, PIECE_BYTES):
                        self._group.broadcast(torch.tensor([len(piece)], device=self._device))
                        self._group.broadcast(piece.to(self._device))
                self._group.broadcast(torch.tensor([0], device=self._device))
                return store.get(f"handle/{update}").decode()
        except (ConnectionError, torch.distributed.DistError) as error:
            self.close()
            raise SetupError(f"The tensors could not be broadcast: {first_line(error)}") from error
        except BaseException:
            self.close()
            raise


def device_id(device: torch.device) -> str:
    """Names a device so that other processes can tell it from their own."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _leave(group: DistributedGroup) -> None:
    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no more threads
        group.abort()


def _own_address(store_path: str) -> str:
    """Returns this machine's address on the route to the store. Nothing is sent."""
    if store_path.startswith("/"):
        return ONE_MACHINE
    host, _, port = store_path.rpartition(":")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, int(port)))
        return str(probe.getsockname()[0])


def _receive_updates(store_path: str, host: str, device: torch.device) -> None:
    store = connect(store_path, STORE_SECONDS)
    group = DistributedGroup(store_path, 1, 2, host, deterministic=False)
    group.join(device)
    for update in count():
        with MemoryFile.create() as memory:
            _receive(group, device, memory)
            store.set(f"handle/{update}", memory.handle)
            deadline = time.monotonic() + IDLE_SECONDS
            while not store.check([f"begin/{update + 1}"]):  # a wait within NCCL would keep the GPU busy
                group.check()
                if time.monotonic() > deadline:
                    return
                time.sleep(POLL_SECONDS)


def _receive(group: DistributedGroup, device: torch.device, memory: MemoryFile) -> None:
    """Takes lengths, each followed by so many bytes, up to a length of 0."""
    length = torch.zeros(1, dtype=torch.int64, device=device)
    buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=device)
    while True:
        group.broadcast(length)
        if not (size := int(length.item())):
            break
        group.broadcast(piece := buffer[:size])
        require_room(memory.size)
        memory.write(piece.cpu().numpy().data)
    group.check()  # after an abort, NCCL gives garbage
    memory.seal()


def _serve(router: socket.socket) -> None:
    """Takes its own address and the sender's device, answers with its store's path, and ends with the socket."""

    def end() -> None:
        store.close()
        os._exit(0)  # a communicator may keep Python from exiting

    def end_with_router() -> None:
        router.recv(1)
        end()

    host, sender = router.recv(256).decode().split()
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    device = torch.device("cpu") if sender == "cpu" else next((gpu for gpu in gpus if device_id(gpu) != sender), None)
    if device is None:  # NCCL takes no two ranks on one GPU
        return
    store = RendezvousStore(host)
    router.sendall(store.path.encode())
    threading.Thread(target=end_with_router, daemon=True).start()
    try:
        with _on(device):
            _receive_updates(store.path, host, device)
    finally:
        end()


if __name__ == "__main__":
    _serve(socket.socket(fileno=sys.stdin.fileno()))
