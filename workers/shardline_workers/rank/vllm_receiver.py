"""Receives the weights that a trainer broadcasts by vLLM's NCCL protocol, as TRL does. The router runs it as a program.

It writes them into shared memory, so the update then goes on as one from a trainer on the server's own host does.
torch.distributed cannot join the trainer's communicator, so this calls NCCL itself.
"""

import ctypes
import math
import os
import pickletools
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import msgspec
import torch
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from shardline_core.admin.vllm_transfer import ITEM_BYTES, InitInfo, Order, UpdateInfo
from shardline_core.errors import SetupError, first_line
from shardline_core.storage.memory_file import MemoryFile
from shardline_kernels.gpu import emulated_gpus
from shardline_workers.checkpoints.formats.tensor_stream import file_header
from shardline_workers.checkpoints.host_memory import require_room

JOIN_SECONDS = 60
ID_KEY = "broadcast_from/0/0"  # under which vLLM's group puts the first object that rank 0 shares
ID_BYTES = 128
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # from nccl.h
_COPY_BYTES = 64 << 20


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


class Communicator:
    """Joins a group of two, in which rank 0 broadcasts. Its calls wait for NCCL, and cannot be interrupted."""

    def __init__(self, unique_id: bytes, rank: int) -> None:
        self.device = torch.device("cpu" if emulated_gpus() else "cuda")
        warmup = torch.zeros(1, device=self.device)
        library = os.environ.get("VLLM_NCCL_SO_PATH") or "libnccl.so.2"  # by default the one that torch has loaded
        self._nccl, self._handle = ctypes.CDLL(library), ctypes.c_void_p()
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        given = UniqueId.from_buffer_copy(unique_id)
        self._wait(self._nccl.ncclCommInitRank(ctypes.byref(self._handle), 2, given, rank))
        # The trainer does this at once, and would wait for it. None stands for the default stream.
        self._wait(self._nccl.ncclAllReduce(*_in_place(warmup), _FLOAT32, _SUM, self._handle, None))

    def broadcast(self, data: Tensor) -> None:
        self._wait(self._nccl.ncclBroadcast(*_in_place(data), _UINT8, 0, self._handle, None))

    def _wait(self, result: int) -> None:
        if not result and self.device.type == "cuda":
            torch.cuda.synchronize()
            self._nccl.ncclCommGetAsyncError(self._handle, ctypes.byref(later := ctypes.c_int()))
            result = later.value
        if result:
            raise SetupError(f"NCCL failed: {self._nccl.ncclGetErrorString(result).decode()}")


def _in_place(data: Tensor) -> tuple[ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(data.data_ptr()), ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t(data.numel())


def read_unique_id(pickled: bytes) -> bytes:
    """Finds the id among a pickle's constants. It only lists the opcodes, so nothing in the pickle is run."""
    found = [each for _, each, _ in pickletools.genops(pickled) if isinstance(each, bytes) and len(each) == ID_BYTES]
    if len(found) != 1:
        raise SetupError("The trainer's store holds no NCCL id")
    return found[0]


class Receiver:
    """Collects each update in shared memory, which it keeps until the next one starts."""

    def __init__(self, info: InitInfo) -> None:
        timeout = timedelta(seconds=JOIN_SECONDS)
        store = TCPStore(info.master_address, info.master_port, 2, timeout=timeout, use_libuv=False)
        self._communicator = Communicator(read_unique_id(store.get(ID_KEY)), 1)
        self.memory = MemoryFile.create()

    def start(self) -> None:
        self.memory.close()
        self.memory = MemoryFile.create()

    def receive(self, packing: InitInfo, update: UpdateInfo) -> None:
        """Takes every broadcast of an update. It keeps only the floats, since a trainer changes no other buffer."""
        tensors = list(zip(update.names, update.dtype_names, update.shapes, strict=True))
        sizes = [math.prod(shape) * ITEM_BYTES[dtype] for _, dtype, shape in tensors]
        require_room(sum(sizes))
        for pieces in packing.broadcasts(sizes):
            data = torch.empty(pieces[-1].end, dtype=torch.uint8, device=self._communicator.device)
            self._communicator.broadcast(data)
            for piece in pieces:
                name, dtype, shape = tensors[piece.tensor]
                if "float" in dtype:
                    self._write(name, dtype, shape, data[piece.start : piece.end], piece.first)
            del data
        torch.cuda.empty_cache()

    def _write(self, name: str, dtype: str, shape: list[int], data: Tensor, first: bool) -> None:
        if first:
            self.memory.write(file_header(name, torch.empty(shape, dtype=getattr(torch, dtype), device="meta")))
        for run in data.split(_COPY_BYTES):
            self.memory.write(run.cpu().numpy().data)


def _serve(router: socket.socket) -> None:
    """Answers each order on a thread, so that this one sees the router close the socket even if NCCL hangs."""
    receivers: list[Receiver] = []

    def obey(order: Order) -> str:
        match order:
            case "join", InitInfo() as info, _:
                receivers.append(Receiver(info))
            case "start", _, _:
                receivers[0].start()
            case "receive", InitInfo() as packing, UpdateInfo() as update:
                receivers[0].receive(packing, update)
            case _:
                receivers[0].memory.seal()
        return receivers[0].memory.handle

    def answer(line: bytes) -> None:
        try:
            outcome = obey(msgspec.json.decode(line, type=Order)), ""
        except Exception as error:
            outcome = "", first_line(error)
        router.sendall(msgspec.json.encode(outcome) + b"\n")

    thread = ThreadPoolExecutor(1)
    for line in router.makefile("rb"):
        thread.submit(answer, line)
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=sys.stdin.fileno()))
