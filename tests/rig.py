"""A router over real sockets, in front of scripted replicas and a scripted controller."""

import asyncio
import copy
import os
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import aiohttp
import openai
from msgspec.structs import replace

from shardline_cluster.control.operations import OperationQueue
from shardline_cluster.control.publisher import Listing, Publisher, RouterReport
from shardline_cluster.revision import Revision
from shardline_cluster.state import ReplicaState
from shardline_core import wire
from shardline_core.messages import Command, Load, Output, Report
from shardline_core.settings import ServeSettings
from shardline_router.server import Router

OPTIONS = ServeSettings(model="org/model", api_key="api-secret", admin_key="admin-secret", max_queue=1)
DONE = [], {}  # the outcome of an operation with no results and no summary


class ScriptedReplica:
    def __init__(self, name):
        self.name, self.role = name, "prefill" if name.startswith("p") else "decode"
        self.commands = asyncio.Queue()
        self.epoch = 1  # which a new link is told

    async def take(self, count):
        return [await self.commands.get() for _ in range(count)]

    async def listen(self):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = wire.Address(*self.server.sockets[0].getsockname(), os.urandom(wire.SECRET_BYTES))
        return self

    def state(self, state="ready", **fields):
        address = self.address if state in ("ready", "draining", "asleep") else None
        return ReplicaState(id=self.name, state=state, version="v1", tp=1, role=self.role, address=address, **fields)

    def announce(self, epoch, **fields):
        self.writer.write(wire.encode(Report(Load(), epoch=epoch, **fields)))

    def report(self, *outputs, **fields):
        self.writer.write(wire.encode(Report(Load(), list(outputs), **fields)))

    def send(self, *outputs, **load):
        self.writer.write(wire.encode(Report(Load(**load), list(outputs))))

    async def _serve(self, reader, writer):
        assert await reader.readexactly(wire.GREETING_BYTES) == self.address.greeting(wire.ROUTER)
        self.writer, decoder = writer, wire.Decoder(Command)
        self.announce(self.epoch)
        while data := await reader.read(1 << 16):
            for command in decoder.feed(data):
                self.commands.put_nowait(command)
        writer.close()


class ScriptedController:
    """The real operation queue and publisher, with no Ray. An operation changes to `model`, until the test gives its
    outcome or its error. It also stands in for the supervisor and the ledger.
    """

    def __init__(self, model, state):
        self.commands, self.outcomes, self.model = asyncio.Queue(), asyncio.Queue(), None
        self.state, self.revision, self.ledger, self._first = state, Revision(), {}, model
        self.demands = asyncio.Queue()
        self.publisher = Publisher(self)
        self.publisher.list_models(model)
        self.queue = OperationQueue(self, SimpleNamespace(read=self.ledger.get, write=self.ledger.__setitem__))

    def describe(self):
        return self.state

    async def recover(self):
        pass

    async def memory(self):
        return []

    async def perform(self, command):
        self.publisher.list_models(*filter(None, [self._first, self.model]))
        async with self.publisher.change():
            self.commands.put_nowait(command)
            if isinstance(outcome := await self.cancellation.run(self.outcomes.get()), Exception):
                raise outcome
            return outcome

    async def stranded(self):
        return (await self.publisher.sync()).stranded

    async def relist(self, model):
        self.publisher.list_models(model)
        await self.publisher.sync()

    def handle(self):
        """Its calls as Ray gives them, with copies for results."""

        def method(call):
            async def remote(*arguments):
                result = call(*arguments)
                await asyncio.sleep(0)  # the actor's tasks go on while Ray serializes a reply
                return copy.deepcopy(await result if asyncio.iscoroutine(result) else result)

            return SimpleNamespace(remote=remote)

        calls = {"submit": self.queue.submit, "wait": self.queue.wait, "operations": self.queue.all}
        calls |= {"operation": self.queue.find, "cancel": self.queue.cancel, "memory": lambda _: self.memory()}
        calls |= {"note_demand": lambda demands, _: self.demands.put_nowait(demands)}
        return SimpleNamespace(**{name: method(call) for name, call in calls.items()})


@asynccontextmanager
async def deployed(router, settings, controller, replica, cluster_state):
    """Has the router serve one model, and follow its controller."""
    first = await controller.publisher.watch(RouterReport())
    deployment = router.add(Listing(settings.model_name, settings), first)

    async def follow(published):
        while True:
            published = await controller.publisher.watch(deployment.follow(published))

    def publish(*replicas, **changes):
        controller.state = cluster_state(replicas=replicas, **changes)
        controller.revision.advance()
        deployment.fleet.update(controller.state)  # at once, so that a test need not wait for it

    following = asyncio.create_task(follow(first))
    async with replica.server:
        try:
            yield SimpleNamespace(deployment=deployment, replica=replica, controller=controller, publish=publish)
        finally:
            following.cancel()


@asynccontextmanager
async def serving(model, cluster_state, state, grpc=False, member=(), **options):
    replica = await ScriptedReplica("r0").listen()
    controller = ScriptedController(model, cluster_state(replicas=(replica.state(state),)))
    router = Router(settings := replace(OPTIONS, **options), controller.handle(), *member)
    stack = AsyncExitStack()
    first = await stack.enter_async_context(deployed(router, settings, controller, replica, cluster_state))

    async def add_model(name, model=model, on_demand=False, **own):
        """Another model, with its own replica and controller. One that starts on demand has no replica yet."""
        replica = await ScriptedReplica("r0").listen()
        states = partial(cluster_state, min_replicas=0 if on_demand else 1)
        controller = ScriptedController(model, states(replicas=() if on_demand else (replica.state(),)))
        settings = replace(OPTIONS, model=name, **own)
        added = await stack.enter_async_context(deployed(router, settings, controller, replica, states))
        await added.deployment.fleet.started.wait()
        return added

    async def note_serving():
        await router.ready()
        controller.publisher.has_served = True
        controller.revision.advance()

    noting = asyncio.create_task(note_serving())
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    grpc_sockets = [socket.create_server(("127.0.0.1", 0))] if grpc else []
    grpc_address = grpc and f"127.0.0.1:{grpc_sockets[0].getsockname()[1]}"
    await router.start([listener], grpc_sockets)
    if state == "ready":
        await router.ready()
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=OPTIONS.api_key, max_retries=0)
    async with stack, client, aiohttp.ClientSession(url) as http:
        try:
            yield SimpleNamespace(
                router=router,
                fleet=first.deployment.fleet,
                add_model=add_model,
                **vars(first),
                client=client,
                http=http,
                url=url,
                grpc_address=grpc_address,
                address=listener.getsockname(),
            )
        finally:
            noting.cancel()
            await router.close()


async def answer(rig, *tokens, finish="length", **fields):
    """Ends the next sequence with these tokens, and gives its Submit."""
    submit = await rig.replica.commands.get()
    rig.replica.send(Output(submit.id, list(tokens), cached_tokens=0, finish=finish, **fields))
    return submit


def ask(rig, **fields):
    return asyncio.create_task(rig.client.completions.create(model="org/model", prompt="Hello", **fields))


async def open_stream(rig, **fields):
    """A stream whose first token has been read, and its Submit."""
    pending = ask(rig, stream=True, **fields)
    submit = await rig.replica.commands.get()
    rig.replica.send(Output(submit.id, [260], cached_tokens=0))
    stream = await pending
    assert (await anext(stream)).choices[0].text == " the"
    return stream, submit


async def status(rig):
    async with rig.http.get("/admin/status", headers={"Authorization": f"Bearer {OPTIONS.admin_key}"}) as response:
        return await response.json()


async def join(rig, name="r1", *others):
    """Another replica, once it takes sequences. It prefills if its name begins with p. `others` have joined before."""
    replica = await ScriptedReplica(name).listen()
    rig.publish(rig.replica.state(), *(each.state() for each in others), replica.state())
    while not (await status(rig))["replicas"][-1]["linked"] or not hasattr(replica, "writer"):
        pass
    await status(rig)  # its first report has been sent, and is read before this is answered
    return replica


async def status_of(rig, path, key=None):
    async with rig.http.get(path, headers={"Authorization": f"Bearer {key}"} if key else {}) as response:
        return response.status
