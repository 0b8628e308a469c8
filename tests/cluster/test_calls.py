"""Collective calls to ranks over real sockets, with a thread for each rank and no Ray."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from msgspec import Struct
from msgspec.structs import replace

from replicas import LocalReplica, make_spec
from shardline_cluster.replica.rpc import RpcClient, RpcFailed
from shardline_core.messages import PAUSED, Load, Paused, Report, Sampling, Submit
from shardline_core.wire import ROUTER, SUPERVISOR
from shardline_workers.rank import rpc, shards
from shardline_workers.rank.links import Link
from shardline_workers.rank.roles import Follower, Leader
from shardline_workers.rank.rpc import Answer, Call, Heartbeat
from tiny import write_model

PROMPT = list(range(40))
ENDLESS = Sampling(max_tokens=100_000)
BOTH, SECONDS = [0, 1], 120


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1 << 17)


class Ranks:
    """Two ranks that serve `spec` as epoch 1."""

    def __init__(self, spec, pool):
        self.leader = Leader("127.0.0.1")
        self.address = self.leader.address
        self.runs = [pool.submit(rank.run) for rank in (self.leader, Follower(1, "127.0.0.1", self.address))]
        self.loop, self.link = asyncio.new_event_loop(), RpcClient(self.address, lambda: None)
        pool.submit(self.loop.run_forever)
        asyncio.run_coroutine_threadsafe(self.link.connect(), self.loop).result()
        self.stage(spec, epoch=1).result()
        self.call(rpc.Swap(1), BOTH)
        self.call(rpc.ResumeServing(1))

    def begin(self, method, ranks=(0,), seconds=SECONDS):
        return asyncio.run_coroutine_threadsafe(self.link.call(method, ranks, seconds), self.loop)

    def call(self, *arguments):
        return [reply.result for reply in self.begin(*arguments).result()]

    def stage(self, spec, seconds=SECONDS, epoch=2):
        [uri] = self.call(rpc.OpenRendezvous(epoch, spec))
        return self.begin(rpc.StageShard(epoch, spec, (uri,), False), range(spec.weights.tp), seconds)

    def weight_bytes(self):
        return [use["weight_bytes"] for use in self.call(rpc.Memory(), BOTH)]


class Router:
    def __init__(self, address):
        self.link = Link.connect(address, ROUTER)
        self.reports = self.link.messages(Report)
        self.first = next(self.reports)

    def until(self, condition):
        return next(filter(condition, self.reports))

    def answer(self, number, max_tokens=5, epoch=1):
        """Its tokens, and how many of the prompt's were cached."""
        self.link.send(Submit(number, PROMPT, Sampling(max_tokens=max_tokens), epoch=epoch))
        outputs = []
        while not (outputs and outputs[-1].finish):
            outputs += [output for output in next(self.reports).outputs if output.id == number]
        return [token for output in outputs for token in output.tokens], outputs[0].cached_tokens


@pytest.fixture
def ranks(model):
    with ThreadPoolExecutor(3) as pool:
        ranks = Ranks(make_spec(model, tp=2, kv_cache_tokens=1 << 17), pool)
        yield ranks
        ranks.leader.stop(InterruptedError())
        ranks.loop.call_soon_threadsafe(ranks.loop.stop)
    ranks.loop.close()
    assert isinstance(ranks.runs[0].exception(), InterruptedError | ConnectionError)
    assert isinstance(ranks.runs[1].exception(), ConnectionError)


@pytest.fixture
def held_loads(ranks, monkeypatch):
    """Loads wait until the event is set."""
    released, open_group = threading.Event(), shards.open_group
    monkeypatch.setattr(shards, "open_group", lambda *arguments: released.wait() and open_group(*arguments))
    yield released
    released.set()


def test_ranks_answer_and_a_swap_changes_the_answer_and_forgets_the_cache(model, ranks):
    router = Router(ranks.address)
    before = LocalReplica(model, tp=2).answer(PROMPT, max_tokens=20).tokens
    after = LocalReplica(model, quantize="int4-32").answer(PROMPT, max_tokens=20).tokens
    assert before != after
    assert [router.answer(number, 20) for number in (1, 2)] == [(before, 0), (before, 32)]
    kv_bytes = sum(use["kv_bytes"] for use in ranks.call(rpc.Memory(), BOTH))
    assert kv_bytes == make_spec(model, tp=2).weights.kv_bytes_per_token << 17

    ranks.stage(make_spec(model, quantize="int4-32")).result()
    for epoch, expected in [(2, after), (1, before)]:
        drained = ranks.begin(rpc.Drain())
        router.until(lambda report: report.epoch == PAUSED)
        router.link.send(Paused())
        drained.result()
        ranks.call(rpc.Swap(epoch), BOTH)
        ranks.call(rpc.ResumeServing(epoch))
        assert len(router.until(lambda report: report.evicted).evicted) == 3
        assert router.until(lambda report: report.epoch is not None).epoch == epoch
        assert router.answer(3, 20, epoch) == (expected, 0)


def test_two_epochs_take_turns_and_the_router_hears_only_of_the_current_ones_cache(model, ranks):
    router = Router(ranks.address)
    before = LocalReplica(model, tp=2).answer(PROMPT, max_tokens=20).tokens
    after = LocalReplica(model, quantize="int4-32").answer(PROMPT, max_tokens=20).tokens
    router.link.send(Submit(1, PROMPT, ENDLESS, epoch=1))
    cached = set(router.until(lambda report: report.stored).stored)
    ranks.stage(make_spec(model, quantize="int4-32")).result()
    ranks.call(rpc.StartShard(2))
    ranks.call(rpc.Swap(2, overlap=True), BOTH)
    ranks.call(rpc.ResumeServing(2))
    assert set(router.until(lambda report: report.evicted).evicted) >= cached
    assert router.until(lambda report: report.epoch is not None).epoch == 2
    for _ in range(40):
        report = router.until(lambda report: report.outputs)
        assert (report.stored, report.load.running) == ([], 1)
    assert [router.answer(2, 20, epoch=2)[0], router.answer(3, 20, epoch=1)[0]] == [after, before]

    assert [status["weight_bytes"] > 0 for status in ranks.call(rpc.Discard(frozenset([2])), BOTH)] == [True, False]
    dropped = router.until(lambda report: report.held is not None)
    assert (dropped.held, dropped.load.running) == ([2], 0)
    assert router.answer(4, 20, epoch=2) == (after, 32)


def test_steps_go_on_while_a_shard_starts_and_a_discard_interrupts_it(model, ranks):
    held = ranks.weight_bytes()
    ranks.stage(make_spec(model, tp=2)).result()
    starting = ranks.begin(rpc.StartShard(2))  # on rank 0 alone, whose test step then waits for rank 1
    assert len(Router(ranks.address).answer(1)[0]) == 5
    assert not starting.done()
    ranks.call(rpc.Discard(frozenset([1])), BOTH)
    with pytest.raises(RpcFailed):
        starting.result()
    assert (ranks.weight_bytes(), len(Router(ranks.address).answer(1)[0])) == (held, 5)


def test_a_drain_waits_for_what_the_router_sent_before_it_knew(ranks):
    router = Router(ranks.address)
    drained = ranks.begin(rpc.Drain())
    router.until(lambda report: report.epoch == PAUSED)
    assert len(router.answer(1)[0]) == 5
    ranks.weight_bytes()  # answered after the drain would have been
    assert not drained.done()
    router.link.send(Paused())
    drained.result()


def test_after_a_forced_drain_what_the_router_sent_before_it_knew_never_runs(ranks):
    router = Router(ranks.address)
    router.link.send(Submit(1, PROMPT, ENDLESS, epoch=1))
    router.until(lambda report: report.outputs)
    ranks.call(rpc.Drain(force=True))
    ranks.call(rpc.ResumeServing(1))
    router.link.send(Submit(2, PROMPT, ENDLESS, epoch=1))
    router.link.send(Paused())
    router.link.send(Submit(3, PROMPT, ENDLESS, epoch=1))
    router.until(lambda report: report.forced)
    assert router.until(lambda report: report.outputs).load.running == 1
    assert {output.id for output in next(router.reports).outputs} == {3}


def test_steps_go_on_while_a_shard_is_staged(model, ranks, held_loads):
    staging = ranks.stage(make_spec(model, tp=2))
    assert len(Router(ranks.address).answer(1)[0]) == 5
    held = ranks.weight_bytes()
    held_loads.set()
    staging.result()
    assert ranks.weight_bytes() == [2 * each for each in held]
    ranks.call(rpc.Discard(frozenset([1])), BOTH)
    assert ranks.weight_bytes() == held


def test_a_call_past_its_deadline_changes_nothing_and_its_late_reply_is_not_the_next_calls(model, ranks, held_loads):
    held, threads = ranks.weight_bytes(), set(threading.enumerate())
    with pytest.raises(RpcFailed, match=r"rank 0: it gave no answer to StageShard in 0\.05 s"):
        ranks.stage(make_spec(model, tp=2), seconds=0.05).result()
    assert ranks.weight_bytes() == held  # and so the abort has arrived
    loads = set(threading.enumerate()) - threads
    router = Router(ranks.address)
    drained = ranks.begin(rpc.Drain())
    router.until(lambda report: report.epoch == PAUSED)
    held_loads.set()
    for thread in loads:
        thread.join()
    assert ranks.weight_bytes() == held
    assert not drained.done()
    router.link.send(Paused())
    assert [reply.error for reply in drained.result()] == [None]


def test_each_rank_has_its_own_result_or_error(model, ranks):
    ranks.stage(make_spec(model)).result()
    ranks.call(rpc.Drain())
    ranks.call(rpc.Swap(2), BOTH)
    with pytest.raises(RpcFailed, match="rank 1: it holds no weights") as failure:
        ranks.call(rpc.Checksum(), BOTH)
    assert [bool(reply.result) for reply in failure.value.replies] == [True, False]


def test_a_method_that_is_not_registered_is_not_run_and_the_ranks_serve_on(ranks):
    class Stop(Struct, tag=True):
        pass

    link = Link.connect(ranks.address, SUPERVISOR)
    link.send(Call(1, (0, 1), Stop()))
    assert all(isinstance(each, Heartbeat) for each in link.messages(Answer))  # until the link is dropped
    assert len(Router(ranks.address).answer(1)[0]) == 5


def test_routers_get_their_own_outputs_under_the_same_ids_and_all_learn_the_cache(ranks):
    first = Router(ranks.address)
    expected, _ = first.answer(1)
    first.link.send(Submit(2, PROMPT[::-1], ENDLESS, epoch=1))
    first.until(lambda report: report.outputs)
    second = Router(ranks.address)
    assert (second.first.epoch, second.first.load.running, second.first.outputs) == (1, 1, [])
    assert len(second.first.stored) >= 4
    assert second.answer(2) == (expected, 32)
    assert second.until(lambda report: report.stored).outputs == []

    second.link.send(Submit(3, PROMPT, ENDLESS, epoch=1))
    second.until(lambda report: report.load.running == 2)
    first.link.close()
    second.until(lambda report: report.load.running == 1)
    assert [each.id for each in second.until(lambda report: report.outputs).outputs] == [3]


def test_a_drain_waits_for_every_router_that_still_lives(ranks):
    first, second, third = (Router(ranks.address) for _ in range(3))
    drained = ranks.begin(rpc.Drain())
    for router in first, second:
        router.until(lambda report: report.epoch == PAUSED)
    first.link.send(Paused())
    assert len(second.answer(1)[0]) == 5  # it was sent before that router's answer
    second.link.send(Paused())
    ranks.call(rpc.Memory())
    assert not drained.done()
    third.link.close()
    drained.result()


def test_a_peer_that_reads_nothing_holds_up_no_sender_and_then_gets_all_in_order():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender, reader = Link(socket.create_connection(server.getsockname())), Link(server.accept()[0])
    sent = [bytes([number]) * (1 << 20) for number in range(40)]
    for message in sent:
        sender.post(message)
    assert list(islice(reader.messages(bytes), len(sent))) == sent
    for link in sender, reader:
        link.close()


@pytest.mark.parametrize("peer", [ROUTER, SUPERVISOR, 1])
def test_a_peer_without_the_secret_is_dropped_and_holds_nobody_up(ranks, peer):
    address = ranks.address
    with socket.create_connection((address.host, address.port)):  # says nothing
        assert list(Link.connect(replace(address, secret=bytes(32)), peer).messages(object)) == []
        assert Router(address).first.load == Load()
