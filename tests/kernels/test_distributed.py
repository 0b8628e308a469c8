"""How the torch.distributed group fails, and where it listens. tests/gpu has its collectives, in real processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

from shardline_kernels.distributed import Board, DistributedGroup

HOST, CPU = "127.0.0.1", torch.device("cpu")


@pytest.fixture
def board():
    with closing(Board(HOST)) as board:
        yield board


def make_groups(board, **options):
    return [DistributedGroup(board.path, rank, 2, HOST, False, **options) for rank in range(2)]


def listeners():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def test_it_listens_on_loopback_only_and_leaves_no_listener(pool):
    before = listeners()
    with closing(Board(HOST)) as board:
        groups = make_groups(board)
        list(pool.map(lambda group: group.join(CPU), groups))
        assert [address.ip for address in listeners() - before] == [HOST] * 3
        for group in groups:
            with group.leaving():
                pass
    assert listeners() == before


def test_a_rank_that_never_comes_is_named(board):
    with pytest.raises(ConnectionError, match="rank 1 did not reach"):
        make_groups(board, timeout=0.05)[0].join(CPU)


@pytest.mark.parametrize("aborting", [0, 1])
def test_an_abort_by_any_rank_ends_a_wait_to_join(board, pool, aborting):
    groups = make_groups(board)
    waiting = pool.submit(groups[0].join, CPU)
    groups[aborting].abort()
    with pytest.raises(ConnectionError, match="aborted"):
        waiting.result(30)


@pytest.mark.parametrize("cause", ["own abort", "peer's abort", "lost board"])
def test_a_wait_in_a_collective_ends(board, pool, cause):
    groups = make_groups(board)
    list(pool.map(lambda group: group.join(CPU), groups))
    waiting = pool.submit(groups[0].all_reduce, torch.ones(3))
    {"own abort": groups[0].abort, "peer's abort": groups[1].abort, "lost board": board.close}[cause]()
    with pytest.raises(ConnectionError):
        waiting.result(30)
    with groups[0].leaving(), groups[1].leaving():
        pass
