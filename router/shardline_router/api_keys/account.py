"""Counts what one API key has used, and holds it to its own limits. Time is an argument, in seconds."""

import math
from collections import defaultdict
from typing import Literal

from msgspec import Struct

from shardline_core.errors import ApiError, invalid
from shardline_router.api_keys.file import ApiKey
from shardline_router.tallies import Tally

BACKGROUND_SHARE = 0.5  # of a minute's allowance. The rest is left to the key's interactive requests

Rate = Literal["requests", "tokens"]


class RateLimited(ApiError):
    """Reports that a key has reached a limit of its own, and in how many seconds it may try again."""

    def __init__(self, key: ApiKey, limit: str, seconds: float = 1) -> None:
        self.retry_seconds = math.ceil(seconds)
        message = f"The API key {key.name!r} has reached its limit of {limit}. Try again in {self.retry_seconds} s."
        super().__init__(429, "rate_limit_exceeded", message)


def retry_seconds(error: ApiError) -> int:
    """Returns the Retry-After of a 429 or a 503."""
    return error.retry_seconds if isinstance(error, RateLimited) else 1


class LeakyBucket:
    """Holds recent use, of which the limit drains away in each minute. The limit may change at any time."""

    def __init__(self) -> None:
        self._level = self._updated = 0.0

    def add(self, amount: int, per_minute: int | None, now: float) -> None:
        if per_minute:
            self._level = max(0.0, self._level - (now - self._updated) * per_minute / 60) + amount
            self._updated = now

    def level(self, per_minute: int | None, now: float) -> int:
        self.add(0, per_minute, now)
        return round(self._level)

    def wait(self, per_minute: int | None, now: float, background: bool) -> float:
        """Returns the seconds until there is room for one more."""
        self.add(0, per_minute, now)
        if not per_minute:
            return 0.0
        room = max(1, per_minute * BACKGROUND_SHARE) if background else per_minute
        return max(0.0, (self._level + 1 - room) * 60 / per_minute)


class TokenCounts(Struct):
    """Counts what one key has used of one model."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


class Account:
    """Holds one name's use. It lasts through any change of that name's secrets and limits.

    A reply's length is not known when it starts, so tokens are charged as they come. A key that is over its limit
    starts nothing until it has made up for that, and no reply is cut short.
    """

    def __init__(self, key: ApiKey, tally: Tally | None = None) -> None:
        self.key, self._tally = key, tally or Tally()
        self.tokens = defaultdict[str, TokenCounts](TokenCounts)  # by model
        self._requests, self._tokens = LeakyBucket(), LeakyBucket()

    @property
    def is_limited(self) -> bool:
        key = self.key
        return bool(key.max_open_requests or key.max_sequences or key.requests_per_minute or key.tokens_per_minute)

    def levels(self, now: float) -> dict[Rate, int]:
        """Says how much of each allowance is used up."""
        requests = self._requests.level(self.key.requests_per_minute, now)
        return {"requests": requests, "tokens": self._tokens.level(self.key.tokens_per_minute, now)}

    def hear(self, rate: Rate, amount: int, now: float) -> None:
        """Charges what the key has spent at another router."""
        if rate == "requests":
            self._requests.add(amount, self.key.requests_per_minute, now)
        else:
            self._tokens.add(amount, self.key.tokens_per_minute, now)

    def open_request(self, already_open: int, now: float, background: bool = False) -> None:
        """Charges for one request, or raises RateLimited and charges nothing."""
        self._check_rates(self._requests.wait(self.key.requests_per_minute, now, background), now, background)
        if (limit := self.key.max_open_requests) and already_open >= limit:
            raise RateLimited(self.key, f"{limit} open request(s)")
        if self.key.requests_per_minute:
            self._requests.add(1, self.key.requests_per_minute, now)
            self._tally.tell(self.key.name, "requests", 1)

    def check_start(self, sequences: int, held: int, now: float, background: bool = False) -> None:
        """Raises ApiError unless the key may start that many sequences beside those that it holds."""
        key = self.key
        if key.max_sequences and sequences > key.max_sequences:
            raise invalid(
                "n",
                f"The request needs {sequences} sequences (prompts times n); this API key may hold "
                f"{key.max_sequences}. Split the request.",
            )
        self._check_rates(0, now, background)
        if key.max_sequences and held + sequences > key.max_sequences:
            raise RateLimited(key, f"{key.max_sequences} sequence(s) at once")

    def priority(self, asked: int) -> int:
        """Returns the priority that a request gets, which is no sooner than its key allows."""
        return asked if self.key.min_priority is None else max(asked, self.key.min_priority)

    def charge(self, tokens: int, now: float) -> None:
        if self.key.tokens_per_minute:
            self._tokens.add(tokens, self.key.tokens_per_minute, now)
            self._tally.tell(self.key.name, "tokens", tokens)

    def _check_rates(self, request_wait: float, now: float, background: bool) -> None:
        """Raises RateLimited for the rate that needs the longer wait."""
        key = self.key
        if (token_wait := self._tokens.wait(key.tokens_per_minute, now, background)) > request_wait:
            raise RateLimited(key, f"{key.tokens_per_minute} tokens per minute", token_wait)
        if request_wait:
            raise RateLimited(key, f"{key.requests_per_minute} request(s) per minute", request_wait)
