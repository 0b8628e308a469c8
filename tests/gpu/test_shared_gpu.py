"""Two NCCL ranks on one GPU, which is all that most test hosts have. Stand-ins use gloo.

NCCL refuses two ranks on one GPU of one host, so each is given a host id of its own, and they talk through sockets.
NCCL does not support that, so a failure here need not be Shardline's.
"""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from batches import make_batch
from replicas import make_spec
from shardline_kernels.distributed.store import RendezvousStore
from shardline_kernels.gpu import describe_gpu, local_gpu_ids, select_gpu
from shardline_workers.engine.model_runner import Runner
from shardline_workers.rank.rendezvous import open_group
from tests.gpu.test_collectives import HOST, be_rank
from tiny import write_model

ON_GPU = torch.cuda.is_available()
BATCHES = [
    make_batch([(0, 3, [0])], [5, 6, 7], [2]),
    make_batch([(3, 1, [0])], [8], [0]),
]  # a mixed graph, then a decode


@pytest.mark.xfail(ON_GPU, reason="NCCL does not support it", strict=False)
def test_the_collectives_and_a_model_work_between_two_ranks_on_one_gpu(tmp_path):
    write_model(tmp_path, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    root = Path(__file__).parents[2]
    paths = os.pathsep.join(filter(None, [str(root), str(root / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
    with closing(RendezvousStore(HOST)) as first, closing(RendezvousStore(HOST)) as second:
        command = [sys.executable, __file__, first.path, second.path, tmp_path]
        ranks = [subprocess.Popen([*command, rank], env=environment | {"NCCL_HOSTID": f"host-{rank}"}) for rank in "01"]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()


def run_model(store_path, folder, rank, gpu):
    select_gpu(gpu)
    spec = make_spec(folder, gpu=describe_gpu(gpu), tp=2, max_running=1, step_tokens=4, threads=4 if ON_GPU else 1)
    reference = Runner(replace(spec, weights=replace(spec.weights, device="cpu", tp=1), backend="reference"))
    reference.start()
    with closing(Runner(spec, group := open_group(spec, rank, store_path, HOST))) as runner:
        runner.start()
        for batch in BATCHES:
            logits, expected = runner.forward(batch).cpu(), reference.forward(batch)
            if rank == 0:
                torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        group.min_over_ranks(0)  # no rank leaves while the other is at work


if __name__ == "__main__":
    first, second, folder, rank = sys.argv[1:]
    be_rank(first, int(rank), 2, local_gpu_ids()[0])
    run_model(second, folder, int(rank), local_gpu_ids()[0])
