"""A connection to any OpenAI-style server, for `bench` and `eval`."""

from typing import Self

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Struct

from shardline.client import Client
from shardline.inputs.flags import check_key
from shardline_core.errors import SetupError, first_line

REFUSALS = (429, 503)
NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)


class _Model(Struct):
    id: str
    task: object = None  # only Shardline says, and another server may mean anything by it


class _Models(Struct):
    data: list[_Model]


class Remote:
    """An HTTP session, as an async context manager. With no `model`, it uses the first listed that generates."""

    url_flag, key_flag, model_flag = "--url", "--api-key", "MODEL"  # for errors

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None, timeout: float = 600) -> None:
        check_key(self.key_flag, api_key)
        self.url = Client(url.rstrip("/").removesuffix("/completions").removesuffix("/chat")).url
        if "@" in self.url.split("/")[2]:
            raise SetupError(
                f"{self.url_flag} must not hold a user or password, as it is written to the results. "
                f"Use {self.key_flag}."
            )
        self.model = model or ""
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._timeout = timeout

    async def __aenter__(self) -> Self:
        # A connection for each request, since a server may close an idle one just as it is reused.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=min(self._timeout, 30), sock_read=self._timeout),
        )
        try:
            self.model = self.model or await self._first_model()
        except BaseException:
            await self._session.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def _first_model(self) -> str:
        url, advice = f"{self.url}/v1/models", f"Check {self.url_flag}, or give {self.model_flag}."
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status != 200:
                    advice = f"Check {self.key_flag}." if response.status in (401, 403) else advice
                    raise SetupError(f"{url} answered {(await refusal(response)).rstrip('.')}. {advice}")
                models = msgspec.json.decode(await response.read(), type=_Models).data
                return next((each for each in models if each.task not in ("embed", "rerank")), models[0]).id
        except NETWORK_ERRORS as error:
            raise SetupError(f"No answer from {self.url} ({first_line(error)}). Is a server running there?") from error
        except (msgspec.DecodeError, IndexError) as error:
            raise SetupError(f"{url} lists no model. {advice}") from error


async def refusal(response: aiohttp.ClientResponse) -> str:
    try:
        body = msgspec.json.decode(await response.read())
        return f"{response.status}: {message(body.get('error') or body.get('message') or body['detail'])}"
    except (msgspec.DecodeError, ValueError, KeyError, AttributeError):
        return f"{response.status}: {response.reason}"


def message(error: object) -> str:
    """Returns a server's error as short text with no control characters."""
    text = str(error.get("message", error) if isinstance(error, dict) else error)
    return "".join(character if character.isprintable() else " " for character in text[:300])
