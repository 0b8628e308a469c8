import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shardline_workers.rank.numa import NumaBinding, NumaNode, choose_node

GIB = 1 << 30
CORES = sorted(os.sched_getaffinity(0))


def node(name, unclaimed, free=50, cores=32):
    return NumaNode(name, frozenset(range(cores)), unclaimed, 64 * GIB, free * GIB)


@pytest.mark.parametrize(
    ("nodes", "threads", "gib", "own", "chosen"),
    [
        ([node("a", 16), node("b", 32, free=1)], 16, 1, None, "b"),
        ([node("a", 32), node("b", 32, free=51)], 16, 1, None, "b"),
        ([node("a", 16), node("b", 32)], 16, 1, "a", "a"),
        ([node("a", 15), node("b", 32)], 16, 1, "a", "b"),
        ([node("a", 32), node("b", 32)], 33, 1, None, None),
        ([node("a", 11), node("b", 11)], 21, 1, None, None),
        ([node("a", 32), node("b", 32)], 8, 65, None, None),
        ([node("a", 32), node("b", 0, cores=0)], 8, 1, None, None),
    ],
    ids=["least claimed", "most memory", "stays", "moves", "too wide", "crowded", "too large", "one usable node"],
)
def test_a_rank_takes_a_node_only_if_all_of_it_fits_there(nodes, threads, gib, own, chosen):
    found = choose_node(nodes, threads, gib * GIB, own)
    assert (found and found.name) == chosen


@pytest.fixture
def sysfs(tmp_path):
    """Describes two of this machine's cores as two nodes, of which the second has more free memory."""
    if len(CORES) < 2:
        pytest.skip("it needs two cores")
    for index, core in enumerate(CORES[:2]):
        (tmp_path / f"node{index}/cpu{core}").mkdir(parents=True)
        memory = f"Node {index} MemTotal:  9000 kB\nNode {index} MemFree:   {100 + index} kB\n"
        (tmp_path / f"node{index}/meminfo").write_text(memory)
    yield tmp_path
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), CORES)


def test_ranks_spread_over_the_nodes_and_one_that_outgrows_its_node_gives_it_up(sysfs):
    first, second, third = (NumaBinding(sysfs) for _ in range(3))
    with ThreadPoolExecutor(1) as older_thread:
        older_thread.submit(int).result()
        first.bind(1, 1000)
        assert older_thread.submit(os.sched_getaffinity, 0).result() == {CORES[1]}
    for binding in (second, third, first):
        binding.bind(1, 1000)
    assert (first.node.name, second.node.name, third.node) == ("node1", "node0", None)

    first.resize(2)
    assert (first.node, sorted(os.sched_getaffinity(0))) == (None, CORES)
    first.resize(1)
    third.bind(1, 1000)
    assert (first.node, third.node.name) == (None, "node1")


def test_a_rank_runs_anywhere_if_the_nodes_cannot_be_read(sysfs):
    (sysfs / "node1/meminfo").unlink()
    for root in (sysfs, sysfs / "missing"):
        NumaBinding(root).bind(1, 1000)
        assert sorted(os.sched_getaffinity(0)) == CORES
