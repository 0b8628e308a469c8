"""Admits requests and runs each on its model's fleet. Every protocol enters here, and nothing here needs HTTP."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import ParamSpec, TypeVar

from msgspec.structs import replace

from shardline_core.errors import ApiError, overloaded, quote, shutting_down
from shardline_core.served import ServedModel
from shardline_core.settings import ServeSettings
from shardline_core.tokenizer.conversation import Conversation
from shardline_router.api_keys.keyring import Keyring
from shardline_router.deployments import Deployment, Deployments
from shardline_router.fleet.request_state import RequestState
from shardline_router.fleet.shares import Shares
from shardline_router.images.loader import ImageLoader
from shardline_router.lanes import Lanes
from shardline_router.limits import (
    MAX_BODY_BYTES,
    MAX_HELD_BODY_BYTES,
    MAX_IMAGE_BODY_BYTES,
    SMALL_BODY_BYTES,
    SPARE_REQUESTS,
)
from shardline_router.metrics.meters import ServerMeters
from shardline_router.metrics.trace import current, current_key, in_background
from shardline_router.pacing import with_rests
from shardline_router.peers.peers import Peers
from shardline_router.processing.input import TokenizedRequest
from shardline_router.processing.pooling import PoolingProcessor
from shardline_router.processing.prompt_images import check_takes_images
from shardline_router.processing.request import PoolingRequest, Request, check_task
from shardline_router.processing.resumption import process

P = ParamSpec("P")
T = TypeVar("T")

# Work that takes about a millisecond, which no stream will notice, is done on the event loop. A thread would double it.
INLINE_TEXT_BYTES = 4096
INLINE_JSON_BYTES = 32 << 10
_INLINE_TEXTS = 32  # prompts and bad words, each of which is a call to the tokenizer
_NEARLY_FULL = 64  # with fewer places left in a model's queues, several routers take turns to admit


class Frontend:
    """Owns the deployments and the admission limits, and starts the requests that the protocols have translated."""

    def __init__(self, settings: ServeSettings) -> None:
        self.lenient = not settings.strict_requests
        self.event_ids = not settings.omit_event_ids
        self.deployments = Deployments()
        self.meters = ServerMeters()
        self.keyring = Keyring(settings.api_key, settings.api_keys_file)
        self.limiter = AdmissionLimiter(self.deployments, self.keyring)
        self.peers = Peers(self.deployments, self.keyring, self.meters, self.limiter.requests)
        self._lanes = Lanes()
        self._images = ImageLoader(settings.allowed_media_domains)

    async def submit(self, request: Request | PoolingRequest, name: str, size: int = 0) -> RequestState:
        """Tokenizes a request and starts all of its sequences, or raises ApiError and starts none.

        `name` picks a model or an adapter, and `size` is the body's, in bytes. The caller must enter the result's
        `with` block before it awaits anything.
        """
        deployment = self.deployments.for_request(name)
        check_task(deployment.fleet.model, name or deployment.name, request.task)
        deployment.fleet.check_room()
        with contextlib.ExitStack() as held, self.limiter.hold_body(deployment, size):
            held.enter_context(deployment.admit(_request_limit(deployment)))
            self.deployments.used.set()
            if isinstance(chat := request.prompts[0], Conversation) and chat.images:
                request = replace(request, prompts=(await self.load_images(chat, name, held),))
                size = max(size, INLINE_TEXT_BYTES + 1)
            state = await self._start(deployment, request, name, size)
            state.held = held.pop_all()
            return state

    async def take_turn(self) -> None:
        """Waits for this router's turn among several, if a limit may refuse the request. Admit it before any await."""
        if self.peers.linked:
            fleets = (each.fleet for each in self.deployments.all)
            full = any(each.capacity - each.places.sequences.total < _NEARLY_FULL for each in fleets)
            if full or self.keyring.accounts[current_key()].is_limited:
                await self.peers.take_turn()

    async def load_images(self, chat: Conversation, name: str, held: contextlib.ExitStack) -> Conversation:
        """Returns a chat that is ready to be tokenized. Its files count against the budget until `held` is closed."""
        check_takes_images(self.pick(name), chat)
        return await self._images.load(chat, held) if chat.images else chat

    @property
    def chat_bytes(self) -> int:
        """Gives the limit on a body that may hold images. It applies before the body has named its model."""
        return MAX_IMAGE_BODY_BYTES if any(each.fleet.model.images for each in self.deployments.all) else MAX_BODY_BYTES

    async def _start(
        self, deployment: Deployment, request: Request | PoolingRequest, name: str, size: int
    ) -> RequestState:
        fleet, tokenized = deployment.fleet, None
        sequences = len(request.prompts) * request.choices if isinstance(request, Request) else 1
        account = self.keyring.accounts[key := current_key()]
        # The weights may change while the request is tokenized, and then it is tokenized again.
        while tokenized is None or not fleet.takes(tokenized.model, sequences):
            # For a model that has to start, tokenizing comes first, so that a bad request starts nothing.
            dormant = tokenized is None and fleet.needs_start and not fleet.published.held
            model = deployment.pick(name, fleet.model if dormant else await fleet.next_model(sequences))
            if tokenized is None or tokenized.model is not model:
                if isinstance(request, Request):
                    tokenized = await self._tokenize(deployment, request, model, size)
                else:
                    small = len(request.prompts) <= _INLINE_TEXTS and request.characters <= INLINE_TEXT_BYTES
                    tokenized = await self.run(small, PoolingProcessor(model, request).process)
                    sequences = min(tokenized.places, fleet.capacity)  # an empty queue takes any request
            await self.take_turn()
        background = in_background()
        account.check_start(sequences, self.sequences_of(key, background), time.monotonic(), background)
        fleet.admit(tokenized.model, sequences)
        if background and not fleet.background_places.allows(key, sequences, max(sequences, fleet.capacity)):
            raise overloaded(f"its replicas hold {fleet.capacity} background sequences")
        tokenized.cache_salt = self.keyring.cache_salt(key, tokenized.cache_salt)
        tokenized.priority = account.priority(tokenized.priority)
        state = fleet.dispatcher.start(tokenized)
        state.charge_to(account, fleet.background_places if background else fleet.places)
        return state

    async def _tokenize(
        self, deployment: Deployment, request: Request, model: ServedModel, size: int
    ) -> TokenizedRequest:
        only_ids = not (request.echo or request.prediction) and all(isinstance(each, list) for each in request.prompts)
        small = size <= (INLINE_JSON_BYTES if only_ids else INLINE_TEXT_BYTES)
        small &= len(request.prompts) + len(request.bad_words) <= _INLINE_TEXTS
        small &= not (request.stream and request.stream.tokens)
        tokenized = await self.run(small, process, model, deployment.defaults.apply(request, model))
        if tokenized.spec:
            tokenized.grammar = await deployment.grammars.compile(tokenized.spec, model.lexicon)
        return tokenized

    def resolve(self, name: str | None, task: str = "generate") -> str:
        """Returns the name that a request gave, or else that of the first model for the task. Raises a 404."""
        deployment = self.deployments.for_request(name, task)
        return name or deployment.name

    def pick(self, name: str) -> ServedModel:
        """Returns the model or the adapter that has this name, without starting it. Raises a 404."""
        return self.deployments.for_request(name).pick(name)

    def sequences_of(self, key: str, with_background: bool = True) -> int:
        """Counts an API key's sequences in every model."""
        fleets = [each.fleet for each in self.deployments.all]
        background = sum(each.background_places.sequences.held[key] for each in fleets) if with_background else 0
        return background + sum(each.places.sequences.held[key] for each in fleets)

    def check_room(self) -> None:
        """Refuses a request before its body is read, if it can only be for one model and that one has no room."""
        if len(self.deployments.all) == 1:
            self.deployments.for_request(None).fleet.check_room()

    def check_ready(self, name: str = "") -> None:
        """Raises ApiError unless the server takes requests and the named model can answer them.

        With no name, every model must have loaded, and then any one will do. A load balancer would otherwise cut off
        the healthy models because of a broken one. A probe needs no key, so the errors name no model and no cause.
        """
        self.limiter.check_open()
        fleets = [each.fleet for each in self.deployments.listed if not name or each.has(name)]
        if not fleets:
            raise ApiError(404, "model_not_found", f"The model {quote(name)} does not exist. See /v1/models.", "model")
        if not all(each.started.is_set() for each in fleets):
            raise ApiError(503, "starting", "The model is still loading. Try again when /health answers 200.")
        if all(each.state.asleep for each in fleets):
            raise ApiError(503, "asleep", "The server is asleep. An operator can wake it with POST /admin/wake.")
        if not any(each.healthy for each in fleets):
            raise ApiError(503, "no_replica", "No replica is ready. Try again when /health answers 200.")

    async def run(self, small: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` on the event loop if its body is small, and otherwise on a thread."""
        if small:
            return work(*args, **kwargs)
        size, model = (trace.body_bytes, trace.model) if (trace := current.get()) else (0, "")
        job = partial(work, *args, **kwargs)
        owner = f"{current_key()}\n{model}" if self.deployments.several else current_key()
        return await self._lanes.run(owner, size, partial(with_rests, job) if self._cores_wanted else job)

    @property
    def _cores_wanted(self) -> bool:
        """Says whether ranks are working on CPUs, where a busy thread of the router's slows every stream."""
        fleets = (each.fleet for each in self.deployments.all)
        busy = (each.state for each in fleets if each.places.sequences.total or each.background_places.sequences.total)
        return any(replica.ranks[0].device == "cpu" for state in busy for replica in state.replicas if replica.ranks)

    def close(self) -> None:
        for each in self.deployments.all:
            each.grammars.close()
        self._lanes.close()
        self._images.close()


def _request_limit(deployment: Deployment) -> int:
    return 2 * deployment.fleet.capacity + SPARE_REQUESTS


class AdmissionLimiter:
    """Counts a request as open from its headers until its reply has been sent, however slowly its client reads.

    The server's limit is the sum of its models' limits, so a model that has reached its own leaves the others theirs.
    Background requests are counted apart, so that none of them is ever the reason for refusing an interactive one.
    """

    def __init__(self, deployments: Deployments, keyring: Keyring) -> None:
        self._deployments, self._keyring = deployments, keyring
        self.closed = False  # it refuses new requests
        self.requests = Shares()
        self._interactive, self._background = Shares(), Shares()  # the same requests, by their class
        self.body_bytes = Shares()

    @property
    def open_requests(self) -> int:
        return self.requests.total

    @property
    def shared(self) -> dict[str, Shares]:
        """Names what several routers count together. Bodies fill one process's memory, so each has its own budget."""
        return {"requests": self.requests, "interactive": self._interactive, "background": self._background}

    def check_open(self) -> None:
        if self.closed:
            raise shutting_down()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Counts one open request for the length of the block, or raises ApiError if its key may not have another."""
        self.check_open()
        key, background = current_key(), in_background()
        limit = sum(map(_request_limit, self._deployments.all)) // (2 if background else 1)
        shares, held = (self._background, self.requests) if background else (self._interactive, self._interactive)
        if not shares.allows(key, 1, limit):
            raise overloaded(f"{limit} requests are open")
        self._keyring.accounts[key].open_request(held.held[key], time.monotonic(), background)
        for each in shares, self.requests:
            each.add(key, 1)
        try:
            yield
        finally:
            for each in shares, self.requests:
                each.add(key, -1)

    @contextlib.contextmanager
    def hold_body(self, deployment: Deployment, size: int) -> Iterator[None]:
        """Keeps the large bodies that wait for one model from filling the budget that all the models share."""
        size = size if size > SMALL_BODY_BYTES and len(self._deployments.all) > 1 else 0
        if size and deployment.body_bytes + size > (limit := MAX_HELD_BODY_BYTES // 2):
            raise overloaded(f"{limit} bytes of bodies wait for the model {quote(deployment.name)}")
        deployment.body_bytes += size
        try:
            yield
        finally:
            deployment.body_bytes -= size


class HeldBody:
    """Counts one body against the limiter's byte budget for the length of a `with` block."""

    def __init__(self, limiter: AdmissionLimiter) -> None:
        self._held, self._key, self._size = limiter.body_bytes, current_key(), 0

    def __enter__(self) -> "HeldBody":
        return self

    def __exit__(self, *_: object) -> None:
        self.release(self._size)

    def release(self, size: int) -> None:
        """Gives up to that many bytes back to the budget."""
        size = min(size, self._size)
        self._held.add(self._key, -size)
        self._size -= size

    def grow(self, size: int) -> None:
        """Records the body's size so far, or raises ApiError if that is over budget. A small body is never refused."""
        if trace := current.get():
            trace.body_bytes = size
        if size > max(self._size, SMALL_BODY_BYTES):
            if not self._held.allows(self._key, size - self._size, MAX_HELD_BODY_BYTES):
                raise overloaded(f"it holds {MAX_HELD_BODY_BYTES} bytes of bodies that it has yet to read")
            self._held.add(self._key, size - self._size)
            self._size = size
