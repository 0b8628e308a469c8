"""Keeps a link to every replica, and admits requests onto those that take them."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from shardline_cluster.state import ClusterState
from shardline_router.binding import BoundRequest, ServedModel
from shardline_router.errors import ApiError, invalid
from shardline_router.fleet.balancer import Balancer, Routing
from shardline_router.fleet.link import Link, Listener, Sequence, replica_lost
from shardline_workers.hashing import block_hashes, root_hash
from shardline_workers.protocol import PAUSED, Load
from shardline_workers.wire import Address

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.2
_RECHECK_SECONDS = 0.1  # how soon a waiting request sees that sequences have ended and left it room
_FAILURES_TO_REPORT = 6  # fewer are usual between a rank's death and the supervisor's word of it


class _Follower(Struct):
    """The task that keeps one address linked."""

    address: Address
    task: asyncio.Task[None]


class Fleet:
    def __init__(self, model: ServedModel, state: ClusterState, routing: Routing, max_queue: int) -> None:
        self.state = state
        self.started = asyncio.Event()  # set once every replica has taken sequences at the same time
        self._balancer = Balancer(
            routing, max_running=state.max_running, max_queue=max_queue, cache_tokens=state.kv_cache_tokens
        )
        self._followers: dict[str, _Follower] = {}
        self._links: dict[str, Link] = {}
        self._models = {model.epoch: model}
        self._changing = False
        self._waiting = 0  # requests
        self._changed = asyncio.Event()
        self._closed = False

    @property
    def model(self) -> ServedModel:
        """That of the desired state."""
        return self._models[self.state.epoch]

    @contextlib.contextmanager
    def changing(self, model: ServedModel | None = None) -> Iterator[None]:
        """For as long as replicas are drained in turn, maybe to come back with `model`."""
        self._models |= {model.epoch: model} if model else {}
        self._changing = True
        try:
            yield
        finally:
            self._models, self._changing = {self.state.epoch: self.model}, False
            self._notify()

    def update(self, state: ClusterState) -> None:
        if self._closed:
            return
        self.state = state
        self._balancer.cache_tokens = state.kv_cache_tokens
        wanted = {each.id: each.address for each in state.replicas if each.address}
        for replica, follower in list(self._followers.items()):
            if wanted.get(replica) != follower.address:
                self._drop(replica, replica_lost(replica))
        for replica, address in wanted.items():
            if replica not in self._followers:
                self._followers[replica] = _Follower(address, asyncio.create_task(self._follow(replica, address)))
        self._notify()

    async def close(self) -> None:
        self._closed = True
        tasks = [follower.task for follower in self._followers.values()]
        for replica in list(self._followers):
            self._drop(replica, _shutting_down())
        self._notify()
        await asyncio.gather(*tasks, return_exceptions=True)

    def load(self, replica: str) -> Load | None:
        """What a replica last reported, or None if it is not linked."""
        link = self._links.get(replica)
        return link.load if link and link.is_open else None

    def check_serving(self) -> None:
        if self._closed:
            raise _shutting_down()
        if not self.started.is_set():
            raise ApiError(503, "starting", "The model is still loading. Try again when /health answers 200.")
        if self.state.asleep:
            raise ApiError(503, "asleep", "The server is asleep. An operator can wake it with POST /admin/wake.")
        if all(self.load(each.id) is None for each in self.state.replicas if each.state in ("ready", "draining")):
            raise ApiError(503, "no_replica", "No replica is ready. Try again when /health answers 200.")

    async def next_model(self, sequences: int) -> ServedModel:
        """What to bind a request to. While a change leaves too little room for it, it waits."""
        while True:
            self.check_serving()
            taking = {epoch: replicas for epoch in self._models if (replicas := self._taking(epoch))}
            # The emptiest replicas decide, so that the load stays even while the fleet is partly changed.
            ranked = sorted(
                taking, key=lambda epoch: (-self._balancer.room(taking[epoch]) / len(taking[epoch]), -epoch)
            )
            for epoch in ranked:
                if self.takes(self._models[epoch], sequences):
                    return self._models[epoch]
            await self._wait()

    def takes(self, model: ServedModel, sequences: int) -> bool:
        """Whether `submit` would now start that many sequences, or refuse them as it would with no change."""
        replicas = self._taking(model.epoch)
        whole = not self._changing or len(replicas) == len(self.state.replicas)
        return bool(replicas) and (whole or sequences <= self._balancer.room(replicas))

    def submit(self, request: BoundRequest, listener: Listener) -> list[Sequence]:
        """Starts all of a request's sequences, each prompt's choices in turn, or raises and starts none."""
        replicas = self._taking(request.model.epoch)
        self._admit(len(request.prompts) * request.choices, replicas)
        root = root_hash(request.model.version, request.cache_salt)
        sequences: list[Sequence] = []
        for prompt in request.prompts:
            # A prompt that is scored is computed whole, so no replica's cache is better than another's.
            hashes = [] if prompt.sampling.score_prompt else block_hashes(root, prompt.tokens)
            for choice, ticket in enumerate(
                self._balancer.place(hashes, len(prompt.tokens), request.choices, replicas)
            ):
                sampling = replace(prompt.sampling, choice=choice)
                sequence = self._links[ticket.replica].submit(
                    prompt.tokens, sampling, request.cache_salt, ticket=ticket, listener=listener, index=len(sequences)
                )
                sequences.append(sequence)
        return sequences

    def _taking(self, epoch: int) -> list[str]:
        return [replica for replica, link in self._links.items() if link.epoch == epoch]

    async def _wait(self) -> None:
        if self._waiting >= (limit := self._balancer.capacity * len(self.state.replicas)):
            raise ApiError(
                429, "overloaded", f"The server is full: {limit} requests wait for a change to end. Try again shortly."
            )
        self._waiting += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS if any(map(self._taking, self._models)) else None):
                    await self._changed.wait()
        finally:
            self._waiting -= 1

    def _admit(self, count: int, replicas: list[str]) -> None:
        room, each = self._balancer.room(replicas), self._balancer.capacity
        if count <= room:
            return
        limit = each * len(self.state.replicas)
        if count > limit:
            raise invalid(
                "n",
                f"The request needs {count} sequences (prompts times n); the server holds at most {limit}, "
                "running and queued. Split the request.",
            )
        raise ApiError(
            429,
            "overloaded",
            f"The server is full: each replica holds {each} sequences, running and queued. "
            f"There is room for {room} and the request needs {count}. Try again shortly.",
        )

    async def _follow(self, replica: str, address: Address) -> None:
        failures = 0
        while True:
            link = self._links[replica] = Link(replica, address, self._balancer, self._notify)
            try:
                await _connect(link, address)
            except OSError as error:
                failures += 1
                if failures == _FAILURES_TO_REPORT:
                    logger.warning(
                        "Cannot reach replica %s at %r; is a firewall in the way? %r", replica, address, error
                    )
                link.close(replica_lost(replica))
            await link.closed.wait()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _drop(self, replica: str, error: ApiError) -> None:
        self._followers.pop(replica).task.cancel()
        if link := self._links.pop(replica, None):
            link.close(error)

    def _notify(self) -> None:
        links = [self._links.get(each.id) if each.state == "ready" else None for each in self.state.replicas]
        if links and all(link and link.epoch != PAUSED for link in links):
            self.started.set()
        self._changed.set()
        self._changed = asyncio.Event()


async def _connect(link: Link, address: Address) -> None:
    async with asyncio.timeout(_CONNECT_SECONDS):
        await asyncio.get_running_loop().create_connection(lambda: link, address.host, address.port)


def _shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.")
