"""How the torch.distributed group fails, and where it listens. tests/gpu has its collectives, in real processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from shardline_kernels.distributed.group import DistributedGroup
from shardline_kernels.distributed.store import RendezvousStore

CPU = torch.device("cpu")


@pytest.fixture(params=["127.0.0.1", "::1"])
def host(request, monkeypatch):
    """The second stands for a node's address, and so takes the path for several nodes."""
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # so that TCPStore's look-up of ::1 asks no name server
    if request.param not in [each.address for each in psutil.net_if_addrs()["lo"]]:
        pytest.skip("this machine has no IPv6 loopback")
    return request.param


@pytest.fixture
def store(host):
    with closing(RendezvousStore(host)) as store:
        yield store


def make_groups(store, **options):
    return [DistributedGroup(store.path, rank, 2, "127.0.0.1", False, **options) for rank in range(2)]


def listeners():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def test_it_listens_on_the_given_addresses_only_and_leaves_nothing(host, pool):
    before = listeners()
    with closing(RendezvousStore(host)) as store:
        groups = make_groups(store)
        list(pool.map(lambda group: group.join(CPU), groups))
        assert {address.ip for address in listeners() - before} == {"127.0.0.1", host}
        for group in groups:
            with group.leaving():
                pass
    assert listeners() == before
    assert not Path(store.path).exists()


def test_a_rank_that_never_comes_is_named(store):
    with pytest.raises(ConnectionError, match="rank 1 did not reach"):
        make_groups(store, timeout=0.05)[0].join(CPU)


@pytest.mark.parametrize("aborting", [0, 1])
def test_an_abort_by_any_rank_ends_a_wait_to_join(store, pool, aborting):
    groups = make_groups(store)
    waiting = pool.submit(groups[0].join, CPU)
    groups[aborting].abort()
    with pytest.raises(ConnectionError, match="aborted"):
        waiting.result(30)


@pytest.mark.parametrize("cause", ["own abort", "peer's abort", "lost store"])
def test_a_wait_in_a_collective_ends(store, pool, cause):
    groups = make_groups(store)
    list(pool.map(lambda group: group.join(CPU), groups))
    waiting = pool.submit(groups[0].all_reduce, torch.ones(3))
    {"own abort": groups[0].abort, "peer's abort": groups[1].abort, "lost store": store.close}[cause]()
    with pytest.raises(ConnectionError):
        waiting.result(30)
    with groups[0].leaving(), groups[1].leaving():
        pass
