"""Admits requests and runs them through the fleet. Every protocol enters here, and nothing here needs HTTP."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import ParamSpec, TypeVar

from msgspec.structs import replace

from shardline_cluster.control.publisher import Publication
from shardline_core.errors import overloaded, shutting_down
from shardline_core.served import ServedModel
from shardline_core.settings import ServeSettings
from shardline_core.tokenizer.conversation import Conversation
from shardline_router.api_keys.keyring import Keyring
from shardline_router.fleet.fleet import Fleet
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
from shardline_router.metrics.trace import current, current_key
from shardline_router.pacing import with_rests
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.processing.grammar.checker import GrammarChecker
from shardline_router.processing.input import InputProcessor
from shardline_router.processing.prompt_images import check_takes_images
from shardline_router.processing.request import Request

P = ParamSpec("P")
T = TypeVar("T")

# Work that takes about a millisecond, which no stream will notice, is done on the event loop. A thread would double it.
INLINE_TEXT_BYTES = 4096
INLINE_JSON_BYTES = 32 << 10
_INLINE_TEXTS = 32  # prompts and bad words, each of which is a call to the tokenizer


class Frontend:
    """Owns the fleet and the admission limits, and starts the requests that the protocols have translated."""

    def __init__(self, settings: ServeSettings, published: Publication) -> None:
        self.name = settings.model_name
        self._own_names = settings.model_names
        self.lenient = not settings.strict_requests
        self.defaults = RequestDefaults(settings)
        self.fleet = Fleet(settings, published)
        self.keyring = Keyring(settings.api_key, settings.api_keys_file)
        self.limiter = AdmissionLimiter(self.fleet, self.keyring)
        self._grammars = GrammarChecker(self.lenient)
        self._lanes = Lanes()
        self._images = ImageLoader(settings.allowed_media_domains)

    async def submit(self, request: Request, name: str = "", size: int = 0) -> RequestState:
        """Tokenizes a request and starts all of its sequences, or raises ApiError and starts none.

        `name` picks the model or an adapter, and `size` is the body's, in bytes. The caller must enter the result's
        `with` block before it awaits anything.
        """
        chat = request.prompts[0]
        if not isinstance(chat, Conversation) or not chat.images:
            return await self._start(request, name, size)
        with contextlib.ExitStack() as held:
            request = replace(request, prompts=(await self.load_images(chat, name, held),))
            state = await self._start(request, name, max(size, INLINE_TEXT_BYTES + 1))
            state.held_images = held.pop_all()
            return state

    async def load_images(self, chat: Conversation, name: str, held: contextlib.ExitStack) -> Conversation:
        """Returns a chat that is ready to be tokenized. Its files count against the budget until `held` is closed."""
        check_takes_images(self.pick(name), chat)
        return await self._images.load(chat, held) if chat.images else chat

    @property
    def chat_bytes(self) -> int:
        """Gives the limit on a body that may hold images."""
        return MAX_IMAGE_BODY_BYTES if self.fleet.model.images else MAX_BODY_BYTES

    async def _start(self, request: Request, name: str, size: int) -> RequestState:
        sequences, tokenized = len(request.prompts) * request.choices, None
        only_ids = not (request.echo or request.prediction) and all(isinstance(each, list) for each in request.prompts)
        small = size <= (INLINE_JSON_BYTES if only_ids else INLINE_TEXT_BYTES)
        small &= len(request.prompts) + len(request.bad_words) <= _INLINE_TEXTS
        account = self.keyring.accounts[key := current_key()]
        # The weights may change while the request is tokenized, and then it is tokenized again.
        while tokenized is None or not self.fleet.takes(tokenized.model, sequences):
            model = self.pick(name, await self.fleet.next_model(sequences))
            if tokenized is None or tokenized.model is not model:
                tokenized = await self.run(small, InputProcessor(model).process, self.defaults.apply(request, model))
                if tokenized.spec:
                    tokenized.grammar = await self._grammars.compile(tokenized.spec, model.lexicon)
        account.check_start(sequences, self.fleet.places.sequences.held[key], time.monotonic())
        self.fleet.admit(tokenized.model, sequences)
        tokenized.cache_salt = self.keyring.cache_salt(key, tokenized.cache_salt)
        tokenized.priority = account.priority(tokenized.priority)
        state = self.fleet.dispatcher.start(tokenized)
        state.charge_to(account, self.fleet.places)
        return state

    @property
    def names(self) -> list[str]:
        """Lists the model's names, and then its adapters' names."""
        return [*self._own_names, *self.fleet.model.adapters]

    def pick(self, name: str, model: ServedModel | None = None) -> ServedModel:
        return (model or self.fleet.model).pick("" if name in self._own_names else name, self.name)

    def check_ready(self) -> None:
        """Raises ApiError unless the server takes requests and some replica can make progress."""
        self.limiter.check_open()
        self.fleet.check_healthy()

    async def run(self, small: bool, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` on the event loop if its body is small, and otherwise on a thread."""
        if small:
            return work(*args, **kwargs)
        size = trace.body_bytes if (trace := current.get()) else 0
        job = partial(work, *args, **kwargs)
        return await self._lanes.run(current_key(), size, partial(with_rests, job) if self._cores_wanted else job)

    @property
    def _cores_wanted(self) -> bool:
        """Says whether ranks are generating on CPUs, where a busy thread of the router's slows every stream."""
        devices = (replica.ranks[0].device for replica in self.fleet.state.replicas if replica.ranks)
        return self.fleet.places.sequences.total > 0 and next(devices, None) == "cpu"

    def close(self) -> None:
        self._grammars.close()
        self._lanes.close()
        self._images.close()


class AdmissionLimiter:
    """Counts a request as open from its headers until its reply has been sent, however slowly its client reads."""

    def __init__(self, fleet: Fleet, keyring: Keyring) -> None:
        self._fleet, self._keyring = fleet, keyring
        self._empty = asyncio.Event()
        self._empty.set()
        self.closed = False
        self.requests = Shares()
        self.body_bytes = Shares()

    @property
    def open_requests(self) -> int:
        return self.requests.total

    def check_open(self) -> None:
        if self.closed:
            raise shutting_down()

    async def close(self) -> None:
        """Refuses new requests, and returns once the last open one has ended."""
        self.closed = True
        await self._empty.wait()

    @contextlib.contextmanager
    def admit(self) -> Iterator[None]:
        """Counts one open request for the length of the block, or raises ApiError if its key may not have another."""
        self.check_open()
        if not self.requests.allows(key := current_key(), 1, limit := 2 * self._fleet.capacity + SPARE_REQUESTS):
            raise overloaded(f"{limit} requests are open")
        self._keyring.accounts[key].open_request(self.requests.held[key], time.monotonic())
        self.requests.add(key, 1)
        self._empty.clear()
        try:
            yield
        finally:
            self.requests.add(key, -1)
            if not self.open_requests:
                self._empty.set()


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
