"""A trainer's side of vLLM's NCCL protocol, and for machines with no GPU, a stand-in for NCCL's library."""

import ctypes
import pickle
import socket
import subprocess

import torch

from shardline_core.admin.vllm_transfer import InitInfo
from shardline_workers.rank.vllm_receiver import ID_BYTES, ID_KEY, UniqueId

# The id names a file. Each collective reads its number of bytes from that, and fails unless the caller's is the same.
STAND_IN = r"""
#include <cstdio>
struct Id { char path[128]; };
static int take(FILE *file, void *data, size_t bytes) {
    size_t sent;
    return fread(&sent, 8, 1, file) != 1 || sent != bytes || fread(data, 1, bytes, file) != bytes;
}
extern "C" {
int ncclCommInitRank(FILE **file, int size, Id id, int rank) { return !(*file = fopen(id.path, "rb")) || size != 2 || rank != 1; }
int ncclAllReduce(void *, void *data, size_t count, int type, int op, FILE *file, void *) { return type != 7 || op || take(file, data, 4 * count); }
int ncclBroadcast(void *, void *data, size_t count, int type, int root, FILE *file, void *) { return type != 1 || root || take(file, data, count); }
const char *ncclGetErrorString(int) { return "the ranks disagree"; }
}
"""  # noqa: E501


def build_stand_in(folder):
    """Returns the environment in which a receiver uses it."""
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libnccl.so.2"]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    return {"VLLM_NCCL_SO_PATH": str(folder / "libnccl.so.2"), "SHARDLINE_EMULATED_GPUS": "1"}


class FileCommunicator:
    """Writes what the stand-in reads. It never waits, so each call comes before the request that it belongs to."""

    def __init__(self, path):
        self._path, self.unique_id = path, bytes(path).ljust(ID_BYTES, b"\0")
        path.write_bytes(b"")
        self.broadcast(torch.zeros(4, dtype=torch.uint8))  # the all-reduce of one float

    def broadcast(self, data):
        with self._path.open("ab") as file:
            file.write(len(data).to_bytes(8, "little") + data.numpy().tobytes())


def open_store(unique_id, **packing):
    """Returns the trainer's store, with the id pickled in it as vLLM does, and the `init_info` that points to it."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    options = {"wait_for_workers": False, "use_libuv": False, "master_listen_fd": listener.detach()}
    store = torch.distributed.TCPStore(host, port, 2, is_master=True, **options)
    store.set(ID_KEY, pickle.dumps(UniqueId.from_buffer_copy(unique_id)))
    return store, {"master_address": host, "master_port": port, "rank_offset": 1, "world_size": 2} | packing


def update_info(tensors):
    dtypes = [str(each.dtype).removeprefix("torch.") for each in tensors.values()]
    return {"names": list(tensors), "dtype_names": dtypes, "shapes": [list(each.shape) for each in tensors.values()]}


def send(communicator, init_info, tensors, device="cpu"):
    left = [each.detach().reshape(-1).view(torch.uint8) for each in tensors.values()]
    for pieces in InitInfo(**init_info).broadcasts([len(each) for each in left]):
        data = torch.zeros(pieces[-1].end, dtype=torch.uint8)
        for tensor, _, start, end in pieces:
            data[start:end], left[tensor] = left[tensor][: end - start], left[tensor][end - start :]
        communicator.broadcast(data.to(device))


def real_unique_id():
    unique_id = UniqueId()
    assert not ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.byref(unique_id))
    return bytes(unique_id)
