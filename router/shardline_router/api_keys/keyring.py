"""Tells which key a request came with, and follows the file of keys as it changes."""

import asyncio
import logging
import time
from functools import cached_property
from hashlib import pbkdf2_hmac, sha256
from pathlib import Path

from shardline_core.errors import ApiError, SetupError
from shardline_router.api_keys.account import Account, Rate
from shardline_router.api_keys.file import ApiKey, parse_keys, read_keys_file
from shardline_router.metrics.trace import DEFAULT_KEY
from shardline_router.tallies import Change, Tally

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Keyring:
    """Holds the keys that open one set of routes. With no key and no file, anybody may use them."""

    def __init__(self, key: str | None, file: str | None = None, what: str = "API key") -> None:
        """Reads the file, or raises SetupError."""
        self._key, self._what = key, what
        self.tally = Tally()  # of what the keys spend against their rates
        self._path = None if file is None else Path(file)
        self._names: dict[bytes, str] = {}  # by the secret's hash, so that a lookup's time says nothing of a secret
        self.accounts = {"": Account(ApiKey(name=""))}  # a removed key's stays, for its open requests and its metrics
        self.fault: str | None = None  # why the file as it is now is not in use
        self._text = read_keys_file(self._path) if self._path else ""
        self._use(self._parse(self._text) if self._path else {})

    def identify(self, authorization: str, x_api_key: str = "") -> str:
        """Returns the name of the key in either header, or raises ApiError. It is empty if no key is needed."""
        if self._key is None and self._path is None:
            return ""
        scheme, _, token = authorization.partition(" ")
        texts = (token if scheme.lower() == "bearer" else "", x_api_key)
        if not (given := [each for text in texts if (each := text.strip(" \t"))]):
            message = f"This route needs the {self._what}, sent as 'Authorization: Bearer KEY'."
            raise ApiError(401, "missing_api_key", message)
        for each in given:
            if name := self._names.get(_digest(each)):
                return name
        raise ApiError(401, "invalid_api_key", f"The key that was sent is not the {self._what}.")

    def has(self, name: str) -> bool:
        """Says whether a request could come with that name now."""
        return name in self._names.values() if self._key is not None or self._path else not name

    def levels(self) -> list[Change]:
        """Lists what the keys have lately spent, for a router that has just started."""
        now, accounts = time.monotonic(), self.accounts.items()
        return [(("", name, rate), used) for name, each in accounts for rate, used in each.levels(now).items() if used]

    def hear(self, name: str, rate: Rate, amount: int) -> None:
        if account := self.accounts.get(name):
            account.hear(rate, amount, time.monotonic())

    def owner(self, name: str) -> str:
        """Names a key in stored data. Every server's --api-key has the same name, so a hash is added."""
        return f"{name}:{self._key_hash}" if name == DEFAULT_KEY else name

    @cached_property
    def _key_hash(self) -> str:
        secret = (self._key or "").encode(errors="surrogatepass")
        return pbkdf2_hmac("sha256", secret, b"shardline responses", 10_000, 16).hex()

    def cache_salt(self, name: str, asked: str) -> str:
        """Confines a client's salt to its key's prefix cache. No cache's name has a line break, so none can collide."""
        return f"{self.accounts[name].key.cache or name}\n{asked}" if self._path else asked

    async def follow_file(self) -> None:
        """Uses each new text of the file once two reads in a row have found it, since it may be half written.

        It polls the text and not the file's events or times, which miss swapped links and network file systems.
        """
        seen = tried = self._text
        while self._path:
            await asyncio.sleep(POLL_SECONDS)
            try:
                last, seen = seen, await asyncio.to_thread(read_keys_file, self._path)
                if seen == last and (seen != tried or (self.fault and seen == self._text)):
                    tried = seen
                    self._use(await asyncio.to_thread(self._parse, seen))
                    self._text, self.fault = seen, None
                    logger.info("Read %s again. It has %d key(s)", self._path, len(self._names) - bool(self._key))
            except SetupError as error:
                if str(error) != self.fault:
                    logger.warning("%s The keys stay as they were", error)
                self.fault = str(error)

    def _parse(self, text: str) -> dict[str, ApiKey]:
        assert self._path
        # What is left of a key or a limit that was cut short is valid YAML.
        if text and self._text.startswith(text) and self._text[len(text) :][:1].strip() and not text[-1].isspace():
            raise SetupError(f"--api-keys-file {self._path} ends in the middle of a value. End it with a line break.")
        keys = parse_keys(text, self._path)
        if self._key in keys and keys[self._key].name != DEFAULT_KEY:
            raise SetupError(f"--api-keys-file {self._path} has --api-key's key. Name it {DEFAULT_KEY}, or drop one.")
        return keys

    def _use(self, keys: dict[str, ApiKey]) -> None:
        if self._key is not None:  # an entry of its name gives it limits
            entry = next((each for each in keys.values() if each.name == DEFAULT_KEY), ApiKey(name=DEFAULT_KEY))
            keys = keys | {self._key: entry}
        self._names = {_digest(secret): entry.name for secret, entry in keys.items()}
        for entry in keys.values():
            self.accounts.setdefault(entry.name, Account(entry, self.tally)).key = entry


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogatepass")).digest()  # a header may hold any bytes
