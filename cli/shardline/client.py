"""A small blocking client for a running server."""

import ipaddress
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from shardline.keys import stored_key

DEFAULT_URL = "http://127.0.0.1:8000"


class ClientError(Exception):
    """The server could not be reached, or refused. `status` is set if it answered with an HTTP error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """With no `admin_key`, it uses the one that a server on this machine generated."""

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, admin_key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            host, port = parts.hostname, parts.port
        except ValueError as error:
            raise ClientError(f"{url} is not a URL: {error}.") from error
        if parts.scheme not in ("http", "https") or not host:
            raise ClientError(f"{url} is not an http:// or https:// URL.")
        local = _is_local(host)
        self._api_key = api_key
        self._admin_key = admin_key or (stored_key(port or 80) if local else None)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = self._parse(b"".join(self._lines("/admin/status", self._admin_key)))
        return status

    def chat(self, messages: list[dict[str, str]], **parameters: Any) -> Iterator[str]:
        """Yields the answer's text as it comes. `parameters` are those of /v1/chat/completions."""
        for line in self._lines(
            "/v1/chat/completions", self._api_key, {"messages": messages, **parameters, "stream": True}
        ):
            if line.strip() == b"data: [DONE]":
                return
            if line.startswith(b"data: "):
                event = self._parse(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ClientError(event["error"]["message"])
                yield "".join(choice["delta"].get("content") or "" for choice in event["choices"])
        raise ClientError(f"{self.url} ended the stream before the answer was complete.")

    def _lines(self, path: str, key: str | None, body: object = None) -> Iterator[bytes]:
        request = urllib.request.Request(self.url + path, None if body is None else json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
        try:
            with self._opener.open(request) as response:
                yield from response
        except urllib.error.HTTPError as error:
            raise ClientError(_refusal(error), error.code) from error
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise ClientError(f"No answer from {self.url} ({reason}). Is `shardline serve` running there?") from error

    def _parse(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except ValueError as error:
            raise ClientError(f"{self.url} did not answer in JSON. Is it a Shardline server?") from error


def _refusal(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return f"{error.url} answered {error.code} {error.reason}."


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
