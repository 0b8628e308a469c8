"""The receiver of TRL's broadcasts, as a program. On a GPU it meets real NCCL, and elsewhere a stand-in.

NCCL refuses two ranks on one GPU of one host, so the receiver gets a host id of its own, and they talk through sockets.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import torch

from broadcasting import FileCommunicator, build_stand_in, open_store, real_unique_id, send, update_info
from shardline_core.admin.vllm_transfer import InitInfo
from shardline_core.storage.memory_file import MemoryFile
from shardline_workers.checkpoints.formats.tensor_stream import stream_pieces
from shardline_workers.rank import vllm_receiver

ON_GPU = torch.cuda.is_available()


@pytest.mark.timeout(120, method="thread" if ON_GPU else "signal")  # no signal interrupts NCCL
def test_the_receiver_writes_what_a_trainer_broadcasts(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    own = {"NCCL_HOSTID": "receiver", "NCCL_DEBUG": "WARN"} if ON_GPU else build_stand_in(tmp_path)
    communicator = None if ON_GPU else FileCommunicator(tmp_path / "nccl")
    unique_id = real_unique_id() if ON_GPU else communicator.unique_id
    _store, init_info = open_store(unique_id, packed=True, packed_buffer_size_bytes=1 << 20, use_load_plan=False)
    ours, theirs = socket.socketpair()
    environment = os.environ | own | {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.Popen([sys.executable, "-P", "-m", vllm_receiver.__name__], stdin=theirs, env=environment)
    answers = ours.makefile("rb")

    def tell(*order):
        ours.sendall(msgspec.json.encode(order) + b"\n")

    def answer():
        handle, error = msgspec.json.decode(answers.readline())
        assert not error
        return handle

    with ours, answers:
        theirs.close()
        tell("join", init_info, None)
        communicator = communicator or vllm_receiver.Communicator(unique_id, 0)
        answer()
        for _ in range(2):
            floats = {"a": torch.randn(3).bfloat16(), "b": torch.randn(1000, 777), "c": torch.randn(5, 7).half()}
            tensors = {"counts": torch.arange(3), **floats}
            tell("start", None, None)
            answer()
            if ON_GPU:
                tell("receive", init_info, update_info(tensors))
            send(communicator, init_info, tensors, "cuda" if ON_GPU else "cpu")
            if not ON_GPU:
                tell("receive", init_info, update_info(tensors))
            answer()
            tell("seal", None, None)
            with MemoryFile.open(answer()) as memory:
                assert Path(memory.path).read_bytes() == b"".join(map(bytes, stream_pieces(floats)))
    assert child.wait() == 0


@pytest.mark.parametrize(
    ("packing", "expected"),
    [
        ({}, [[(0, 6)], [(0, 58)], [(0, 100)], [(0, 20)]]),
        ({"packed": True}, [[(0, 6), (6, 64), (64, 164)], [(0, 20)]]),
        (
            {"packed": True, "use_load_plan": False},
            [[(0, 6), (16, 64)], [(0, 10), (16, 64)], [(0, 52)], [(0, 20)]],
        ),
    ],
)
def test_tensors_are_packed_as_each_release_of_vllm_packs_them(packing, expected):
    info = InitInfo(
        master_address="a", master_port=1, rank_offset=1, world_size=2, packed_buffer_size_bytes=64, **packing
    )
    assert [[piece[2:] for piece in each] for each in info.broadcasts([6, 58, 0, 100, 20])] == expected
