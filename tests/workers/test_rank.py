"""Ranks over real sockets, without Ray."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from replicas import LocalReplica, make_spec
from shardline_workers.links import Link
from shardline_workers.protocol import Load, Report, Sampling, Submit
from shardline_workers.rank import Follower, Leader
from shardline_workers.wire import ROUTER

PROMPT = list(range(40))


@pytest.fixture
def address(model):
    spec = make_spec(model, tp=2)
    leader = Leader(spec, "127.0.0.1")
    ranks = [leader, Follower(spec, 1, leader.rendezvous)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: (rank.load(lambda *_: None), rank.join()), ranks))
        runs = [pool.submit(rank.run) for rank in ranks]
        yield leader.rendezvous.address
        leader.stop(InterruptedError())
    assert isinstance(runs[0].exception(), InterruptedError)
    assert isinstance(runs[1].exception(), ConnectionError)


def test_ranks_answer_over_their_link(model, address):
    link, tokens = Link.connect(address, ROUTER), []
    link.send(Submit(1, PROMPT, Sampling(max_tokens=5)))
    for report in link.messages(Report):
        tokens += [token for output in report.outputs for token in output.tokens]
        if any(output.finish for output in report.outputs):
            break
    assert tokens == LocalReplica(model, tp=2).answer(PROMPT, max_tokens=5).tokens


def test_a_new_router_replaces_the_old_one_and_learns_the_cache(address):
    old = Link.connect(address, ROUTER)
    old.send(Submit(1, PROMPT, Sampling(max_tokens=900)))
    stored = next(report.stored for report in old.messages(Report) if report.stored)
    first = next(Link.connect(address, ROUTER).messages(Report))
    assert first.load == Load()
    assert set(first.stored) >= set(stored)


def test_a_peer_without_the_secret_is_dropped_and_holds_nobody_up(address):
    with socket.create_connection((address.host, address.port)):  # says nothing
        assert list(Link.connect(replace(address, secret=bytes(32)), ROUTER).messages(Report)) == []
        assert next(Link.connect(address, ROUTER).messages(Report)).load == Load()
