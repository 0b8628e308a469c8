"""Keeps a link to every ready replica, and admits requests onto them."""

import asyncio
import logging

from msgspec import Struct
from msgspec.structs import replace

from shardline_cluster.state import ClusterState
from shardline_router.binding import BoundRequest
from shardline_router.errors import ApiError, invalid
from shardline_router.fleet.balancer import Balancer, Routing
from shardline_router.fleet.link import Link, Listener, Sequence, replica_lost
from shardline_workers.hashing import block_hashes, root_hash
from shardline_workers.protocol import Load
from shardline_workers.wire import Address

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 5.0
_RECONNECT_SECONDS = 0.2
_FAILURES_TO_REPORT = 6  # fewer are usual between a rank's death and the supervisor's word of it


class _Follower(Struct):
    """The task that keeps one address linked."""

    address: Address
    task: asyncio.Task[None]


class Fleet:
    def __init__(self, state: ClusterState, routing: Routing, max_queue: int) -> None:
        self.state = state
        self.started = asyncio.Event()  # set once every replica has been linked at the same time
        self._balancer = Balancer(
            routing, max_running=state.max_running, max_queue=max_queue, cache_tokens=state.kv_cache_tokens
        )
        self._followers: dict[str, _Follower] = {}
        self._links: dict[str, Link] = {}
        self._closed = False

    def update(self, state: ClusterState) -> None:
        if self._closed:
            return
        self.state = state
        wanted = {each.id: each.address for each in state.replicas if each.state == "ready" and each.address}
        for replica, follower in list(self._followers.items()):
            if wanted.get(replica) != follower.address:
                self._drop(replica, replica_lost(replica))
        for replica, address in wanted.items():
            if replica not in self._followers:
                self._followers[replica] = _Follower(address, asyncio.create_task(self._follow(replica, address)))
        self._check_started()

    async def close(self) -> None:
        self._closed = True
        tasks = [follower.task for follower in self._followers.values()]
        for replica in list(self._followers):
            self._drop(replica, _shutting_down())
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
        if not any(link.is_open for link in self._links.values()):
            raise ApiError(503, "no_replica", "No replica is ready. Try again when /health answers 200.")

    def submit(self, request: BoundRequest, listener: Listener) -> list[Sequence]:
        """Starts all of a request's sequences, each prompt's choices in turn, or raises and starts none."""
        self.check_serving()
        self._admit(len(request.prompts) * request.choices)
        root = root_hash(request.version, request.cache_salt)
        sequences: list[Sequence] = []
        for prompt in request.prompts:
            # A prompt that is scored is computed whole, so no replica's cache is better than another's.
            hashes = [] if prompt.sampling.score_prompt else block_hashes(root, prompt.tokens)
            for choice, ticket in enumerate(self._balancer.place(hashes, len(prompt.tokens), request.choices)):
                sampling = replace(prompt.sampling, choice=choice)
                sequence = self._links[ticket.replica].submit(
                    prompt.tokens, sampling, request.cache_salt, ticket=ticket, listener=listener, index=len(sequences)
                )
                sequences.append(sequence)
        return sequences

    def _admit(self, count: int) -> None:
        room, each = self._balancer.room(), self._balancer.capacity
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
            link = self._links[replica] = Link(replica, address, self._balancer)
            try:
                await _connect(link, address)
            except OSError as error:
                failures += 1
                if failures == _FAILURES_TO_REPORT:
                    logger.warning(
                        "Cannot reach replica %s at %r; is a firewall in the way? %r", replica, address, error
                    )
                link.close(replica_lost(replica))
            self._check_started()
            await link.closed.wait()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _drop(self, replica: str, error: ApiError) -> None:
        self._followers.pop(replica).task.cancel()
        if link := self._links.pop(replica, None):
            link.close(error)

    def _check_started(self) -> None:
        if self.state.replicas and all(self.load(replica.id) is not None for replica in self.state.replicas):
            self.started.set()


async def _connect(link: Link, address: Address) -> None:
    async with asyncio.timeout(_CONNECT_SECONDS):
        await asyncio.get_running_loop().create_connection(lambda: link, address.host, address.port)


def _shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down.")
