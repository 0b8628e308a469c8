"""Streams that outlive their replica, in front of scripted replicas."""

import asyncio

import openai
import pytest
from msgspec.structs import replace

from rig import DONE, OPTIONS, ScriptedReplica, answer, ask, join, open_stream, status, status_of
from shardline_cluster.state import RetiredState
from shardline_core.messages import PAUSED, Cancel, Logprobs, Output, Paused, Submit
from shardline_router.fleet.dispatch import SETTLE_SECONDS, TRIAL_TOKENS
from shardline_workers.engine.scheduler import PrefillBudget, Scheduler
from shardline_workers.engine.sequence import Sequence
from shardline_workers.kv_cache.block_pool import BlockPool

THE, CAT = 260, 2644


async def text_of(stream):
    return "".join([chunk.choices[0].text async for chunk in stream])


async def crash(replica, sequences):
    """The sequences that it is sent when it is back."""
    replica.writer.close()
    return await replica.take(sequences)


def test_a_stream_goes_on_elsewhere_with_its_tokens_seed_and_half_a_stop_string(run):
    async def scenario(rig):
        stream, first = await open_stream(rig, stop=" cat the", seed=5)
        other = await join(rig)
        rig.replica.send(Output(first.id, [CAT]))
        await status(rig)
        rig.publish(rig.replica.state("failed"), other.state())
        second = await other.commands.get()
        assert (second.prompt, second.sampling, second.generated) == (first.prompt, first.sampling, [THE, CAT])
        other.send(Output(second.id, [THE], cached_tokens=0))
        assert (await text_of(stream), await other.commands.get()) == ("", Cancel(second.id))
        assert (await status(rig))["failovers"] == 1

    run(scenario)


def test_a_stream_that_fails_over_goes_ahead_of_the_requests_that_wait_on_its_new_replica(run):
    async def scenario(rig):
        _held = await open_stream(rig, seed=1)
        other = await join(rig)
        rig.replica.announce(PAUSED)  # so that new requests go to the other replica
        assert await rig.replica.commands.get() == Paused()
        pending = [ask(rig, seed=2) for _ in range(2)]
        submits = await other.take(2)
        rig.publish(rig.replica.state("failed"), other.state())
        submits += await other.take(1)

        scheduler = Scheduler(BlockPool(16), PrefillBudget(0, 0), 1, 64, 64)  # it runs one sequence at a time
        for submit in submits:
            scheduler.add(Sequence(submit, "v1"))
        [first] = scheduler.schedule()
        assert [each.sampling.seed for each in submits] == [2, 2, 1]
        assert first.sequence.id == submits[-1].id
        for each in pending:
            each.cancel()

    run(scenario)


def test_only_unfinished_choices_go_on_and_usage_counts_each_token_once(run):
    async def scenario(rig):
        pending = ask(rig, n=2)
        done, left = await rig.replica.take(2)
        rig.replica.send(
            Output(done.id, [THE], cached_tokens=0, finish="length"), Output(left.id, [CAT], cached_tokens=0)
        )
        await status(rig)
        [again] = await crash(rig.replica, 1)
        assert (again.sampling.choice, again.generated) == (1, [CAT])
        rig.replica.send(Output(again.id, [THE], cached_tokens=16, finish="length"))
        reply = await pending
        assert [choice.text for choice in reply.choices] == [" the", " cat the"]
        assert (reply.usage.completion_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (3, 0)

    run(scenario)


def test_a_prompt_that_is_half_scored_goes_on_from_there(run):
    async def scenario(rig):
        options = {"prompt": [THE] * 4, "echo": True, "logprobs": 0, "max_tokens": 0}
        pending = asyncio.create_task(rig.client.completions.create(model="org/model", **options))
        first = await rig.replica.commands.get()
        rig.replica.send(Output(first.id, prompt_logprobs=[Logprobs(-1, []), Logprobs(-2, [])], cached_tokens=0))
        await status(rig)
        [again] = await crash(rig.replica, 1)
        assert again.scored == 2
        rig.replica.send(Output(again.id, prompt_logprobs=[Logprobs(-3, [])], finish="length"))
        assert (await pending).choices[0].logprobs.token_logprobs == [None, -1, -2, -3]

    run(scenario)


def test_old_and_new_requests_wait_for_the_only_replica_while_health_fails(run):
    async def scenario(rig):
        (kept, _), (dropped, _) = await open_stream(rig), await open_stream(rig)
        rig.publish(rig.replica.state("failed"))
        new = ask(rig)
        await dropped.close()
        while (await status(rig))["open_requests"] != 2 or await status_of(rig, "/health") != 503:
            pass
        await status(rig)
        rig.publish(rig.replica.state())
        submits = await rig.replica.take(2)
        assert [each.generated for each in submits] == [[THE], []]
        rig.replica.send(*(Output(each.id, [CAT], cached_tokens=0, finish="length") for each in submits))
        assert (await text_of(kept), (await new).choices[0].text) == (" cat", " cat")
        assert rig.replica.commands.empty()

    run(scenario)


def test_the_wait_for_a_replica_has_a_limit(run):
    async def scenario(rig):
        stream, _ = await open_stream(rig)
        rig.publish(rig.replica.state("failed"))
        with pytest.raises(openai.InternalServerError, match="No replica is ready"):
            await ask(rig)
        with pytest.raises(openai.APIError, match=r"no other took the request within 0\.1 s"):
            await anext(stream)

    run(scenario, failover_seconds=0.1)


def test_suspects_are_tried_alone_and_only_the_one_that_then_crashes_fails(run):
    async def scenario(rig):
        (innocent, _), (guilty, _) = await open_stream(rig, seed=1), await open_stream(rig, seed=2)
        await crash(rig.replica, 2)
        [alone] = await crash(rig.replica, 1)
        new = ask(rig, seed=3)
        while (await status(rig))["open_requests"] != 3:
            pass
        assert (alone.sampling.seed, rig.replica.commands.empty()) == (1, True)

        rig.replica.send(Output(alone.id, [CAT] * TRIAL_TOKENS))
        recalled, alone = await rig.replica.take(2)
        assert (type(recalled), alone.sampling.seed) == (Cancel, 2)
        others = await crash(rig.replica, 2)
        with pytest.raises(openai.APIError, match="crashed while running it alone"):
            await anext(guilty)
        assert [(each.sampling.seed, len(each.generated)) for each in others] == [(1, 1 + TRIAL_TOKENS), (3, 0)]
        rig.replica.send(*(Output(each.id, [THE], cached_tokens=0, finish="length") for each in others))
        assert (await text_of(innocent), (await new).choices[0].text) == (" cat" * TRIAL_TOKENS + " the", " the")

    run(scenario)


def test_a_suspect_is_not_tried_while_other_replicas_may_be_dying_of_the_same_cause(run):
    async def scenario(rig):
        stream, _ = await open_stream(rig)
        await crash(rig.replica, 1)
        clock = asyncio.get_running_loop().time
        crashed = clock()
        [alone] = await crash(rig.replica, 1)
        assert clock() - crashed > 0.99 * SETTLE_SECONDS  # the loop's clock counts whole milliseconds
        rig.replica.send(Output(alone.id, [CAT], finish="length"))
        assert await text_of(stream) == " cat"

    run(scenario)


def test_a_suspect_that_is_closed_gives_its_replica_back(run):
    async def scenario(rig):
        stream, _ = await open_stream(rig)
        for _ in range(2):
            await crash(rig.replica, 1)
        await stream.close()
        assert isinstance(await rig.replica.commands.get(), Cancel)
        await open_stream(rig)

    run(scenario)


def test_the_last_replica_to_pause_takes_every_suspect_before_it_does(run):
    async def scenario(rig):
        _held = [await open_stream(rig, seed=seed) for seed in range(3)]
        for sequences in (3, 1):
            await crash(rig.replica, sequences)
        rig.replica.announce(PAUSED)
        *submits, paused = await rig.replica.take(3)
        assert ([each.sampling.seed for each in submits], paused) == ([1, 2], Paused())

    run(scenario)


def test_requests_far_back_in_the_queue_are_not_suspected_and_waiting_for_trials_has_no_limit(run, caplog):
    async def scenario(rig):
        pending = [ask(rig) for _ in range(6)]
        await rig.replica.take(6)
        await crash(rig.replica, 6)
        *others, alone = await crash(rig.replica, 9)  # the other four run until the trial begins
        assert others[4:] == [Cancel(each.id) for each in others[:4]]
        await asyncio.wait(pending, timeout=1.5)  # past failover_seconds
        rig.replica.send(Output(alone.id, [THE], finish="length"))
        rig.replica.send(Output((await rig.replica.commands.get()).id, [THE], finish="length"))
        rig.replica.send(*(Output(each.id, [THE], finish="length") for each in await rig.replica.take(4)))
        assert len(await asyncio.gather(*pending)) == 6
        assert caplog.text.count("tried alone") == 2  # max_running

    run(scenario, max_queue=8, failover_seconds=1)


def test_a_suspects_choices_take_turns_at_their_trial(run):
    async def scenario(rig):
        _pending = ask(rig, n=2)
        await rig.replica.take(2)
        await crash(rig.replica, 2)
        first, second = await crash(rig.replica, 2)
        rig.replica.send(Output(first.id, [THE] * TRIAL_TOKENS))
        assert await rig.replica.commands.get() == Cancel(first.id)
        rig.replica.send(Output(second.id, [THE] * TRIAL_TOKENS))
        assert (await rig.replica.commands.get()).sampling.choice == 0

    run(scenario)


def test_a_replica_that_is_removed_has_not_crashed(run, caplog):
    async def scenario(rig):
        _held = await open_stream(rig)
        await crash(rig.replica, 1)
        leaving, other = rig.replica.state("draining", leaving=True), await ScriptedReplica("r1").listen()
        rig.publish(leaving)
        rig.publish(other.state())
        await other.commands.get()
        assert "tried alone" not in caplog.text

    run(scenario)


@pytest.mark.parametrize("rescued", [True, False])
def test_a_stream_never_goes_on_with_other_weights(run, served, rescued):
    async def scenario(rig):
        rig.controller.model = served(epoch=2, version="v2")
        await rig.http.post("/admin/wake", headers={"Authorization": f"Bearer {OPTIONS.admin_key}"})
        await rig.controller.commands.get()
        rig.replica.announce(2)
        await status(rig)
        stream, _ = await open_stream(rig)
        rig.replica.writer.close()  # it comes back on epoch 1
        while not await rig.controller.stranded() or await status_of(rig, "/health") != 200:
            await status(rig)
        assert (await rig.controller.stranded(), rig.replica.commands.empty()) == ({2}, True)
        if rescued:
            await status(rig)
            for epoch in (2, PAUSED):
                rig.replica.announce(epoch)
            again = await rig.replica.commands.get()
            assert isinstance(again, Submit)
            rig.replica.send(Output(again.id, [CAT], finish="length"))
            assert await text_of(stream) == " cat"
        else:
            rig.controller.outcomes.put_nowait(DONE)
            with pytest.raises(openai.APIError, match="no other serves those weights"):
                await anext(stream)

    run(scenario)


def test_a_stream_on_retired_weights_waits_for_a_replica_that_runs_them_and_ends_when_they_are_dropped(run, served):
    async def scenario(rig):
        stream, _ = await open_stream(rig)
        retired, rig.replica.epoch = (RetiredState(1, "v1", 1),), 2
        rig.controller.state = replace(rig.controller.state, epoch=2, retired=retired)
        await rig.controller.relist(served(epoch=2, version="v2"))
        rig.replica.writer.close()
        while (await status(rig))["failovers"] != 1:
            pass
        new = ask(rig)
        assert (await answer(rig, THE)).epoch == 2
        assert (await new).system_fingerprint == "v2"
        report = await rig.controller.publisher.sync()
        assert (report.epochs, report.stranded) == ({1: 1, 2: 0}, set())

        rig.replica.announce(None, held=[1, 2])
        again = await rig.replica.commands.get()
        assert (again.epoch, again.generated) == (1, [THE])
        rig.replica.announce(None, held=[2])
        with pytest.raises(openai.APIError, match="forced a change"):
            await anext(stream)
        assert (await rig.controller.publisher.sync()).epochs == {2: 0}

    run(scenario)


def test_a_replica_that_joins_takes_its_share_of_the_queue(run):
    async def scenario(rig):
        pending = [ask(rig) for _ in range(6)]
        submits = await rig.replica.take(6)
        rig.replica.send(*(Output(each.id, cached_tokens=0) for each in submits[:2]), running=2, waiting=4)
        await status(rig)
        other = await join(rig)
        assert await rig.replica.take(3) == [Cancel(each.id) for each in submits[3:]]
        for replica, held in [(rig.replica, submits[:3]), (other, await other.take(3))]:
            replica.send(*(Output(each.id, [THE], finish="length") for each in held))
        assert {reply.choices[0].text for reply in await asyncio.gather(*pending)} == {" the"}

    run(scenario, max_queue=8)
