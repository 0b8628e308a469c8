"""KV that follows its requests, in front of scripted replicas: handovers, warm-ups and prefill replicas."""

import asyncio

import pytest

from rig import answer, join, open_stream, status
from shardline_core.hashing import block_hashes, root_hash
from shardline_core.messages import PAUSED, Cancel, Output, Paused, Prefetch
from shardline_router.fleet import handovers

THE, CAT = 260, 2644
LONG = list(range(1000, 1520))
BLOCKS = block_hashes(root_hash("v1", ""), LONG)


@pytest.fixture
def served(served):
    return lambda **changes: served(**{"max_model_len": 1024} | changes)


def ask_long(rig, **fields):
    return asyncio.create_task(rig.client.completions.create(model="org/model", prompt=LONG, **fields))


async def handing_over(rig):
    return (await rig.controller.publisher.sync()).handing_over


async def counts(rig):
    now = await status(rig)
    return now["handovers"], now["failovers"]


def test_a_leaving_replica_hands_a_stream_over_and_stays_until_the_kv_has_been_fetched(run, monkeypatch):
    monkeypatch.setattr(handovers, "FETCH_SECONDS", 60)

    async def scenario(rig):
        stream, first = await open_stream(rig, seed=5)
        other = await join(rig)
        rig.publish(rig.replica.state("draining", leaving=True), other.state())
        moved = await other.commands.get()
        assert await rig.replica.commands.get() == Cancel(first.id)
        assert (moved.sampling, moved.generated, moved.peer) == (first.sampling, [THE], rig.replica.address)
        rig.replica.send(Output(first.id, [THE]))  # it was already on its way
        assert await handing_over(rig) == {"r0"}
        other.send(Output(moved.id, [CAT], cached_tokens=0))
        assert (await anext(stream)).choices[0].text == " cat"
        assert (await handing_over(rig), await counts(rig)) == (set(), (1, 0))

    run(scenario, failover_seconds=0)


def test_a_leaving_replica_keeps_a_stream_that_no_other_can_take_and_does_not_wait_out_a_queue(run, monkeypatch):
    monkeypatch.setattr(handovers, "FETCH_SECONDS", 0)

    async def scenario(rig):
        _held = await open_stream(rig)
        other = await join(rig)
        leaving = rig.replica.state("draining", leaving=True)
        rig.publish(leaving, other.state("failed"))
        assert (await handing_over(rig), rig.replica.commands.empty()) == ({"r0"}, True)
        rig.publish(leaving, other.state())
        assert (await other.commands.get()).generated == [THE]
        assert await handing_over(rig) == {"r0"}  # the other replica is still in a long step
        other.report()
        await rig.controller.publisher.await_unused({"r0"})

    run(scenario)


def test_a_new_replica_is_told_to_fetch_the_prefix_that_was_reused(run):
    async def scenario(rig):
        for _ in range(2):
            pending = ask_long(rig)
            rig.replica.report(stored=BLOCKS)
            await answer(rig, THE)
            await pending
        other = await join(rig)
        assert await other.commands.get() == Prefetch(BLOCKS, rig.replica.address, 1)

    run(scenario)


def test_a_long_prompts_blocks_stream_to_its_decoder_and_a_short_one_skips_the_trip(run):
    async def scenario(rig):
        reader = await join(rig, "p0")
        pending = ask_long(rig, n=2, seed=3)
        reading = await reader.commands.get()
        assert (reading.prompt, reading.sampling.max_tokens) == (LONG, 0)
        reader.report(Output(reading.id, cached_tokens=32), stored=BLOCKS[:10])
        reader.report(stored=BLOCKS[10:20])
        assert await rig.replica.take(2) == [Prefetch(each, reader.address, 1) for each in (BLOCKS[:10], BLOCKS[10:20])]
        reader.report(Output(reading.id, finish="length"), stored=BLOCKS[20:])
        submits = await rig.replica.take(2)
        assert [(each.sampling.choice, each.peer) for each in submits] == [(0, reader.address), (1, reader.address)]
        rig.replica.send(*(Output(each.id, [THE], cached_tokens=512, finish="length") for each in submits))
        assert (await pending).usage.prompt_tokens_details.cached_tokens == 32

        _short = await open_stream(rig)
        assert reader.commands.empty()
        assert rig.fleet.measure_load()[:2] == (1, 1)

    run(scenario)


@pytest.mark.parametrize("trouble", ["death", "error", "forced change", "decoder pauses"])
def test_a_prompt_goes_on_at_its_decoder_whatever_ends_its_prefill(run, trouble):
    async def scenario(rig):
        reader = await join(rig, "p0")
        pending = ask_long(rig)
        reading = await reader.commands.get()
        match trouble:
            case "death":
                rig.publish(rig.replica.state(), reader.state("failed"))
            case "error":
                reader.send(Output(reading.id, finish="error", error="it ran out of memory"))
            case "forced change":
                reader.announce(PAUSED, forced=True)
            case "decoder pauses":
                rig.replica.announce(PAUSED)
        submit = await answer(rig, THE)
        assert submit.peer == (None if trouble == "death" else reader.address)
        assert ((await pending).choices[0].text, await counts(rig)) == (" the", (0, trouble == "death"))
        if trouble == "decoder pauses":
            assert (await rig.replica.commands.get(), await reader.commands.get()) == (Paused(), Cancel(reading.id))

    run(scenario)


def test_a_prefill_replica_decodes_while_no_other_can_and_then_hands_the_stream_back(run):
    async def scenario(rig):
        reader = await join(rig, "p0")
        pending = ask_long(rig, max_tokens=2)
        reading = await reader.commands.get()
        rig.publish(rig.replica.state("failed"), reader.state())
        cancel, whole = await reader.take(2)
        assert (cancel, whole.sampling.max_tokens) == (Cancel(reading.id), 2)
        reader.send(Output(whole.id, [THE], cached_tokens=0))
        await status(rig)
        rig.publish(rig.replica.state(), reader.state())
        back = await answer(rig, CAT)
        assert (back.generated, back.peer, (await pending).choices[0].text) == ([THE], reader.address, " the cat")

    run(scenario)


def test_a_client_that_goes_away_frees_both_replicas_and_a_prompt_to_score_is_not_split(run):
    async def scenario(rig):
        reader = await join(rig, "p0")
        pending = ask_long(rig)
        reading = await reader.commands.get()
        pending.cancel()
        assert await reader.commands.get() == Cancel(reading.id)
        scoring = ask_long(rig, echo=True, logprobs=0, max_tokens=0)
        assert (await rig.replica.commands.get()).sampling.score_prompt
        assert reader.commands.empty()
        scoring.cancel()

    run(scenario)
