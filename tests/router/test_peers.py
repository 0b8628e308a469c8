"""Two routers and their coordinator in one process, each with its own link to a scripted replica named r0."""

import asyncio
import contextlib
import random
from collections import Counter
from unittest.mock import patch

import aiohttp
import openai
import pytest

from rig import DONE, OPTIONS, answer, ask, open_stream, serving, status
from shardline import Client
from shardline_cluster.control import followers
from shardline_cluster.control.followers import Follower
from shardline_cluster.control.publisher import Demand, RouterReport
from shardline_core import wire
from shardline_core.messages import Cancel, Output
from shardline_router.connections import Connection
from shardline_router.fleet.dispatch import TRIAL_TOKENS
from shardline_router.fleet.shares import QueuePlaces
from shardline_router.protocols.forwarding import CoordinatorPort
from shardline_router.tallies import Tallies

THE = 260


@pytest.fixture
def several(served, cluster_state, tmp_path):
    """Runs a scenario against the coordinator and both routers. The second is as if on another node."""

    async def main(scenario, options):
        async def start(number, coordinator=None):
            own = {"routers": 2, "state_dir": str(tmp_path / ("elsewhere" if number == 2 else "home")), **options}
            router = serving(served(), cluster_state, "ready", member=(number, coordinator), **own)
            return await stack.enter_async_context(router)

        async with asyncio.timeout(60), contextlib.AsyncExitStack() as stack:
            rigs = [coordinator := await start(0)]
            coordinator.hub, coordinator.private = await coordinator.router.coordinate("127.0.0.1")
            stack.callback(coordinator.router.hub.close)
            rigs += [await start(number, CoordinatorPort(coordinator.private, number == 2)) for number in (1, 2)]
            for rig in rigs:
                rig.linking = asyncio.create_task(rig.router.peers.follow(coordinator.hub))
                stack.callback(rig.linking.cancel)
                rig.router.peers.note_serving()
            await until(lambda: all(each.serving for each in coordinator.router.hub.members))
            await scenario(*rigs)

    return lambda scenario, **options: asyncio.run(main(scenario, options))


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


def test_the_queues_fill_once_for_all_routers_and_a_router_that_is_cut_off_goes_by_its_own(several):
    async def scenario(coordinator, first, second):
        streams = [(await open_stream(rig))[0] for rig in (first, second, first)]  # 2 running, and 1 queued
        for rig in first, second:
            with pytest.raises(openai.RateLimitError):
                await ask(rig)
        assert [(await status(rig))["refusals"] for rig in (first, second)] == [2, 2]
        assert coordinator.fleet.measure_load().waiting == 0

        first.linking.cancel()
        await until(lambda: second.deployment.requests.total == 1)
        assert [(await status(rig))["open_requests"] for rig in (first, second)] == [2, 1]
        first.linking = asyncio.create_task(first.router.peers.follow(coordinator.hub))
        await until(lambda: second.deployment.requests.total == first.deployment.requests.total == 3)
        described = await status(second)
        assert (described["refusals"], [each["restarts"] for each in described["routers"]]) == (2, [0, 0])
        for stream in streams:
            await stream.close()
        await until(lambda: not any(each.fleet.places.sequences.total for each in (coordinator, first, second)))

    several(scenario)


def test_the_autoscaler_sees_every_routers_queue_and_a_replicas_own_counts_are_not_doubled(several, cluster_state):
    async def scenario(coordinator, first, second):
        for rig in coordinator, first, second:
            rig.publish(rig.replica.state(), max_replicas=2)
        streams = [await open_stream(rig) for rig in (first, second, second)]
        for rig in coordinator, first, second:
            rig.replica.send(running=2, waiting=1, preemptions=5)
        await until(lambda: coordinator.fleet.load("r0").running)
        totals = await first.router.peers.totals()
        load = coordinator.fleet.measure_load(coordinator.router.hub.pressure(first.deployment.id))
        assert (load.running, load.waiting) == (2, 1)
        meter = totals.of(first.deployment.id).meters.replicas["r0"]
        assert (meter.preemptions, meter.generated_tokens, sum(meter.first_token.counts)) == (5, 3, len(streams))

    several(scenario)


def test_a_suspect_is_tried_with_no_other_routers_sequence_beside_it(several):
    async def scenario(_, first, second):
        (suspect, _), (bystander, running) = await open_stream(first), await open_stream(second)
        for _ in range(2):
            first.replica.writer.close()
            tried = await first.replica.commands.get()
        assert second.replica.commands.get_nowait() == Cancel(running.id)
        assert (await status(second))["waiting_requests"] == 1
        first.replica.send(Output(tried.id, [THE] * TRIAL_TOKENS, cached_tokens=0))
        assert (await second.replica.commands.get()).generated == [THE]
        await suspect.close()
        await bystander.close()

    several(scenario)


def test_a_router_on_another_node_uses_the_coordinators_state_folder(several, tmp_path):
    async def scenario(coordinator, first, remote):
        creating = asyncio.create_task(remote.client.responses.create(model="org/model", input="Hi"))
        opening = await answer(remote, THE)
        stored = await creating
        assert (await first.client.responses.retrieve(stored.id)).output_text == " the"
        follow_up = remote.client.responses.create(model="org/model", input="More", previous_response_id=stored.id)
        creating = asyncio.create_task(follow_up)
        assert (await answer(remote, THE)).prompt[: len(opening.prompt)] == opening.prompt
        assert len((await remote.client.responses.input_items.list((await creating).id)).data) == 3
        await remote.client.responses.delete(stored.id)
        with pytest.raises(openai.NotFoundError, match="was not found"):
            await remote.client.responses.retrieve(stored.id)

        content = random.Random(0).randbytes(3 << 20)
        file = await remote.client.files.create(file=("ü.jsonl", content), purpose="batch")
        assert [(await rig.client.files.content(file.id)).content for rig in (first, remote)] == [content] * 2
        assert [each.filename for each in (await remote.client.files.list(limit=1)).data] == ["ü.jsonl"]
        with pytest.raises(openai.BadRequestError, match="The file is empty"):
            await remote.client.files.create(file=b"", purpose="batch")
        assert not (tmp_path / "elsewhere").exists()

        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {OPTIONS.api_key}"}) as http:
            assert (await http.get(f"http://127.0.0.1:{coordinator.private.port}/v1/files")).status == 403
        await coordinator.router.close()
        with pytest.raises(openai.InternalServerError, match="coordinator, which does not answer"):
            await remote.client.files.list()

    several(scenario)


def test_a_wait_for_an_operation_outlasts_the_router_that_it_was_asking(run):
    async def scenario(rig):
        client, ask_once, broken = Client(rig.url, admin_key=OPTIONS.admin_key), Connection.data_received, []

        def die_once(connection, data):
            if broken:
                return ask_once(connection, data)
            return broken.append(connection.transport.abort())

        operation = await asyncio.to_thread(client.quantize, "int8", wait=False)
        rig.controller.outcomes.put_nowait(DONE)
        with patch.object(Connection, "data_received", die_once):
            assert (await asyncio.to_thread(client.wait, operation.id)).state == "done"
        assert broken

    run(scenario)


def test_the_hub_drops_a_peer_without_its_secret(several):
    async def scenario(coordinator, first, _):
        reader, writer = await asyncio.open_connection("127.0.0.1", coordinator.hub.port)
        writer.write(bytes(wire.GREETING_BYTES - 1) + b"\1")
        assert await reader.read() == b""
        writer.close()
        assert [each["up"] for each in (await status(first))["routers"]] == [True, True]

    several(scenario)


def test_shared_queue_places_decide_as_one_routers_do():
    chance, whole, parts, held = random.Random(0), QueuePlaces(4), [QueuePlaces(4), QueuePlaces(4)], []
    tallies = [Tallies(lambda change, _, other=other: tallies[other].hear([change])) for other in (1, 0)]
    for each, places in zip(tallies, parts, strict=True):
        each.join("places", places)
    for _ in range(2000):
        router, key, new = chance.randrange(2), chance.choice("abc"), chance.randint(1, 20)
        allowed = whole.allows(key, new, 40)
        assert parts[router].allows(key, new, 40) == allowed
        if old := 0 if allowed else held[-1][2]:
            (router, key, _), new = held.pop(), chance.randrange(old)
        for places in whole, parts[router]:
            places.resize(key, old, new)
        held += [(router, key, new)] * bool(new)
    tallies[0].forget_others()
    own = sum((Counter({key: size}) for router, key, size in held if not router), Counter())
    assert +parts[0].sequences.held == own


def test_the_controller_waits_for_every_router_but_only_once_for_one_that_is_gone(run, monkeypatch):
    async def scenario(rig):
        async def follow(number, **report):
            seen = 0
            while True:
                seen = (await publisher.watch(RouterReport(seen, **report), Follower(number, 3))).revision

        publisher = type(rig.controller.publisher)(rig.controller)
        tasks = [asyncio.create_task(follow(number, epochs={1: 2}, demand=Demand(2))) for number in (0, 1)]
        syncing = asyncio.create_task(publisher.sync())
        await status(rig)
        assert not syncing.done()
        tasks.append(asyncio.create_task(follow(2, epochs={1: 1, 2: 0}, stranded=frozenset([1]))))
        merged = await syncing
        assert (merged.epochs, merged.stranded, merged.demand.open) == ({1: 5, 2: 0}, {1}, 4)
        tasks.pop().cancel()
        for seconds in 0.01, 3600:
            monkeypatch.setattr(followers, "ABSENT_SECONDS", seconds)
            assert (await publisher.sync()).epochs == {1: 4}

    run(scenario)
