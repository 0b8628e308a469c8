"""The group over NCCL, with a process for each GPU; or over gloo, with three."""

import subprocess
import sys
import time
from contextlib import closing
from functools import reduce

import pytest
import torch

from shardline_kernels.cuda.device import open_device
from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.distributed.store import RendezvousStore
from shardline_kernels.gpu import count_gpus, local_gpu_ids, select_gpu

HOST = "127.0.0.1"


@pytest.mark.whole_gpu
def test_collectives_work_in_and_out_of_graphs_and_outlive_a_restart_but_not_an_abort(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("SHARDLINE_EMULATED_GPUS", "3")  # with two, every order of adding gives the same sum
    with closing(RendezvousStore(HOST)) as store:
        commands = [[sys.executable, __file__, store.path, str(rank)] for rank in range(1, count_gpus())]
        others = [subprocess.Popen(command) for command in commands]
        try:
            be_rank(store.path, 0, count_gpus(), local_gpu_ids()[0])
            assert [other.wait(60) for other in others] == [0] * len(others)
        finally:
            for other in others:
                other.kill()


def be_rank(store_path, rank, size, gpu):
    select_gpu(gpu)
    device = open_device()
    device.activate()
    group = DistributedGroup(store_path, rank, size, HOST, deterministic=False)
    for deterministic in (False, True):
        group._deterministic = deterministic
        group.join(device.place)
        assert group.min_over_ranks(7 + (rank + 1) % size) == 7
        check_collectives(group, device, size, deterministic)
        group.min_over_ranks(0)  # no rank leaves while another is at work
        with group.leaving():
            device.release()

    group.join(device.place)
    group.min_over_ranks(0)
    began = time.monotonic()
    with pytest.raises(ConnectionError):
        if rank == size - 1:
            group.abort()
        group.all_reduce(torch.ones(4, device=device.place))
        device.download([])()
        group.check()
    with group.leaving():
        device.release()
    assert time.monotonic() - began < 60


def check_collectives(group, device, size, deterministic):
    def inputs(rank, seed, *shape):
        return torch.randn(*shape, generator=torch.Generator().manual_seed(seed * size + rank))

    widths = [33, 0, 20, *[7] * size][:size]
    x, shard = torch.zeros(5, 1001, device=device.place), torch.zeros(5, widths[group.rank], device=device.place)
    narrow, tokens = x.bfloat16(), torch.zeros(5, dtype=torch.int32, device=device.place)
    joined = x.new_zeros(5, 0 if group.rank else sum(widths))

    def work():
        for summed in (x, narrow, x[:0]):
            group.all_reduce(summed)
        group.broadcast(tokens)
        joined.copy_(group.gather(shard, widths))

    replay = device.capture(work)
    for seed, run in enumerate([work, replay, replay, work]):
        x.copy_(inputs(group.rank, seed, *x.shape))
        narrow.copy_(x)
        shard.copy_(inputs(group.rank, seed, *shard.shape))
        tokens.fill_(seed + 100 * group.rank)
        run()
        parts, exact = [inputs(rank, seed, *x.shape) for rank in range(size)], {"rtol": 0, "atol": 0}
        torch.testing.assert_close(x.cpu(), reduce(torch.add, parts), **exact if deterministic else {})
        total = reduce(torch.add, [part.bfloat16().float() for part in parts]).bfloat16()
        torch.testing.assert_close(narrow.cpu(), total, **exact if deterministic else {"rtol": 0, "atol": 0.03 * size})
        assert tokens.tolist() == [seed] * 5
        if group.rank == 0:
            shards = [inputs(rank, seed, 5, width) for rank, width in enumerate(widths)]
            assert torch.equal(joined.cpu(), torch.cat(shards, dim=1))


if __name__ == "__main__":
    be_rank(sys.argv[1], rank := int(sys.argv[2]), count_gpus(), local_gpu_ids()[rank])
