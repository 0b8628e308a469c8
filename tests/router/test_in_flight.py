"""Pauses, and requests that continue under new weights, in front of scripted replicas."""

import asyncio

import pytest

from rig import OPTIONS, ask, open_stream, status
from shardline_cluster.state import RetiredState
from shardline_core.messages import PAUSED, Cancel, Output, Paused

THE, CAT = 260, 2644
SPANS = [{"version": "v1", "start": 0, "end": 1}, {"version": "v2", "start": 1, "end": 3}]


async def publish(rig, **fields):
    vars(rig.controller.publisher).update(fields)
    return await rig.controller.publisher.sync()


async def commit(rig, **state):
    """Ends a change to epoch 2, as the controller does once every replica has swapped."""
    rig.replica.announce(2)
    rig.publish(rig.replica.state(), epoch=2, version="v2", **state)
    return await publish(rig)


async def begin_change(rig, served, **changes):
    rig.controller.publisher.list_models(served(), served(epoch=2, version="v2", **changes))
    await publish(rig, changing=True, continue_on=2)


def test_a_pause_keeps_requests_even_with_no_failover_and_new_requests_wait(run):
    async def scenario(rig):
        stream, first = await open_stream(rig, seed=5)
        await publish(rig, paused=True)
        assert await rig.replica.commands.get() == Cancel(first.id)
        rig.replica.send(Output(first.id, [THE]))  # it was on its way, and will be drawn again
        later = ask(rig)
        while (await status(rig))["waiting_requests"] < 2:
            pass
        rig.replica.announce(PAUSED)
        assert await rig.replica.commands.get() == Paused()
        rig.replica.announce(1)
        rig.publish(rig.replica.state())
        assert (await status(rig))["paused"] and rig.replica.commands.empty()

        await publish(rig, paused=False)
        new, again = sorted(await rig.replica.take(2), key=lambda each: each.generated)
        rig.replica.send(Output(again.id, [CAT], finish="length"), Output(new.id, [THE], finish="length"))
        assert (again.sampling, again.generated) == (first.sampling, [THE])
        [last] = [chunk.choices[0] async for chunk in stream]
        assert last.text == " cat" and "weight_versions" not in last.model_extra
        assert (await later).choices[0].text == " the" and (await status(rig))["failovers"] == 0

    run(scenario, failover_seconds=0)


@pytest.mark.parametrize("drains", [False, True])
def test_a_reply_that_continues_says_which_version_made_each_token(run, served, drains):
    async def scenario(rig):
        stream, streamed = await open_stream(rig, max_tokens=200)
        pending = ask(rig, max_tokens=3)
        whole = await rig.replica.commands.get()
        rig.replica.send(Output(whole.id, [THE], cached_tokens=0))
        await begin_change(rig, served, max_model_len=100)
        if drains:
            rig.replica.announce(PAUSED)
            assert await rig.replica.take(3) == [Cancel(streamed.id), Cancel(whole.id), Paused()]
        else:
            await status(rig)
        report = await commit(rig)
        moved = (await rig.replica.take(2 if drains else 4))[-2:]
        assert (report.stranded, report.epochs) == (set(), {1: 0, 2: 2})
        assert [(each.epoch, each.generated, each.sampling.max_tokens) for each in moved] == [
            (2, [THE], 99),
            (2, [THE], 3),
        ]
        for each in moved:
            rig.replica.send(Output(each.id, [CAT]), Output(each.id, [THE], finish="length"))
        chunks = [chunk async for chunk in stream]
        assert {chunk.system_fingerprint for chunk in chunks} == {"v2"}
        assert chunks[-1].choices[0].weight_versions == (await pending).choices[0].weight_versions == SPANS

    run(scenario)


def test_a_change_that_fails_gives_a_continuing_request_no_token_of_its_weights(run, served):
    async def scenario(rig):
        stream, first = await open_stream(rig, extra_body={"return_weight_versions": True})
        await begin_change(rig, served)
        for epoch in (2, 1):  # it swaps, and then rolls back
            rig.replica.announce(PAUSED)
            rig.replica.announce(epoch)
        *before, again = await rig.replica.take(4)
        assert (before, again.epoch, again.generated) == ([Cancel(first.id), Paused(), Paused()], 1, [THE])
        rig.replica.send(Output(again.id, [CAT], finish="length"))
        assert (await anext(stream)).choices[0].weight_versions == [{"version": "v1", "start": 0, "end": 2}]

    run(scenario)


def test_a_request_that_the_new_context_cannot_hold_finishes_on_its_own_weights(run, served):
    async def scenario(rig):
        stream, first = await open_stream(rig)
        await begin_change(rig, served, max_model_len=2)
        rig.replica.announce(2, held=[1, 2])
        assert (await commit(rig, retired=(RetiredState(1, "v1", 1),))).epochs[1] == 1
        rig.replica.send(Output(first.id, [CAT], finish="length"))
        assert (await anext(stream)).system_fingerprint == "v1" and rig.replica.commands.empty()

    run(scenario)


def test_requests_continue_only_where_their_tokens_mean_the_same(served, sentencepiece):
    adapter, later = served(adapter="a"), served(epoch=2, adapters={"name": served(epoch=2, adapter="a")})
    assert served().successor(later) is later and adapter.successor(later) is later.adapters["name"]
    assert not served(adapter="gone").successor(later)
    assert not served().successor(served(tokenizer=sentencepiece)) and not served().successor(served(vocab_size=9))


def test_only_a_change_of_the_weights_takes_continue(run):
    async def scenario(rig):
        headers = {"Authorization": f"Bearer {OPTIONS.admin_key}"}
        for route, value in (("sleep", "continue"), ("rollback", "abort")):
            async with rig.http.post(f"/admin/{route}", json={"in_flight": value}, headers=headers) as response:
                assert (response.status, (await response.json())["error"]["param"]) == (400, "in_flight")

    run(scenario)


def test_a_paused_server_does_not_wait_for_its_requests_when_it_stops(run):
    async def scenario(rig):
        _held = await open_stream(rig)
        await publish(rig, paused=True)
        await asyncio.wait_for(rig.router.drain(3600), 30)

    run(scenario)
