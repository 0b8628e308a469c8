from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import reduce

import pytest
import torch

from batches import random
from shardline_kernels.cpu.group import SharedGroup, SharedMemory


def make_groups(size, **options):
    with closing(SharedMemory(size)) as memory:
        return [SharedGroup(memory.path, rank, size, **{"spin": False} | options) for rank in range(size)]


def on_every_rank(groups, body):
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(body, groups))


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("spin", [True, False])
def test_all_reduce_adds_in_rank_order_round_after_round(size, spin):
    shapes = [(1, 3), (100, 1001), (0, 5), *[(2, 64)] * 100]  # the second takes several rounds

    def body(group):
        tensors = [random(*shape, seed=i * size + group.rank) for i, shape in enumerate(shapes)]
        for x in tensors:
            group.all_reduce(x)
        return tensors

    for i, results in enumerate(zip(*on_every_rank(make_groups(size, spin=spin), body), strict=True)):
        expected = reduce(torch.add, [random(*shapes[i], seed=i * size + rank) for rank in range(size)])
        assert all(torch.equal(result, expected) for result in results)


def test_gather_joins_uneven_and_empty_shards():
    widths = [20001, 7, 0, 12345]
    shards = [random(5, width) for width in widths]
    results = on_every_rank(make_groups(4), lambda group: group.gather(shards[group.rank], widths))
    assert torch.equal(results[0], torch.cat(shards, dim=1))


def test_a_missing_peer_is_named_at_the_deadline():
    with pytest.raises(ConnectionError, match="rank 1 did not reach"):
        make_groups(2, timeout=0.05)[0].all_reduce(random(1, 4))


def test_an_abort_ends_a_wait():
    waiting, failing = make_groups(2)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(waiting.all_reduce, random(1, 4))
        failing.abort()
        with pytest.raises(ConnectionError, match="aborted"):
            result.result()
