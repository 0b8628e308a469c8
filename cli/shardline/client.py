"""Administers a running server and chats with it, through blocking HTTP calls."""

import contextlib
import getpass
import ipaddress
import json
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from http.client import HTTPException
from typing import Any, Literal, TypedDict, TypeVar, Unpack
from urllib.parse import quote, urlsplit

import msgspec

from shardline_core.admin.key_file import stored_key
from shardline_core.admin.record import USER_HEADER, Operation

DEFAULT_URL = "http://127.0.0.1:8000"
POLL_SECONDS = (0.01, 0.25)  # at first, and at most

T = TypeVar("T")
Place = str | os.PathLike[str]


class ClientError(Exception):
    """Reports that the server was unreachable or refused. `status` is set if it answered with an HTTP error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class OperationError(ClientError):
    """Reports that an operation failed or was cancelled, and that the server serves what it did before."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation.error.message if operation.error else f"{operation.id} failed.")
        self.operation = operation


class Draining(TypedDict, total=False):
    drain_seconds: float  # for a replica's running requests to end, or the change rolls back
    force: bool  # end those requests instead
    timeout_seconds: float | None  # for the whole operation, or it is cancelled


class Client:
    """Administers a server and chats with it.

    A key that is not given comes from SHARDLINE_API_KEY or SHARDLINE_ADMIN_KEY, unless a local server generated one.

    A method that starts an operation returns it once it is done, or raises OperationError. With `wait=False` it returns
    at once; pass the id to `wait`, `operation` or `cancel`. Paths are the server's.
    """

    def __init__(self, url: str = DEFAULT_URL, api_key: str | None = None, admin_key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            parts = urlsplit(self.url)
            host, port = parts.hostname, parts.port
        except ValueError as error:
            raise ClientError(f"{url} is not a URL: {error}.") from error
        if parts.scheme not in ("http", "https") or not host:
            raise ClientError(f"{url} is not an http:// or https:// URL.")
        self.is_local = local = _is_local(host)
        self._api_key = api_key or os.environ.get("SHARDLINE_API_KEY")
        self._admin_key = admin_key or (local and stored_key(port or 80)) or os.environ.get("SHARDLINE_ADMIN_KEY")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if local else None))

    def status(self) -> dict[str, Any]:
        return self._admin("status", dict[str, Any])

    def load(
        self,
        source: Place,
        *,
        key_file: Place | None = None,
        revision: str | None = None,
        tokenizer: Place | None = None,
        model_config: Place | None = None,
        hf_overrides: dict[str, Any] | None = None,
        load_format: str | None = None,
        readers: int | None = None,
        wait: bool = True,
        **draining: Unpack[Draining],
    ) -> Operation:
        places = {"source": source, "key_file": key_file, "tokenizer": tokenizer, "model_config": model_config}
        reading = {"revision": revision, "hf_overrides": hf_overrides, "load_format": load_format, "readers": readers}
        return self._start("load", wait, **places, **reading, **draining)

    def quantize(
        self, scheme: str, *, calibrate: str | None = None, wait: bool = True, **draining: Unpack[Draining]
    ) -> Operation:
        """`calibrate` is "auto", or a text or JSONL file that the server can read."""
        return self._start("quantize", wait, scheme=scheme, calibrate=calibrate, **draining)

    def reshard(self, tp: int, *, wait: bool = True, **draining: Unpack[Draining]) -> Operation:
        return self._start("reshard", wait, tp=tp, **draining)

    def scale(self, replicas: int | str, *, wait: bool = True, **draining: Unpack[Draining]) -> Operation:
        """Sets the number of replicas, or a range such as "1:4", which turns autoscaling on."""
        return self._start("scale", wait, replicas=replicas, **draining)

    def rollback(self, *, wait: bool = True, **draining: Unpack[Draining]) -> Operation:
        return self._start("rollback", wait, **draining)

    def save(
        self,
        target: Place,
        *,
        format: Literal["safetensors", "tensorizer"] = "safetensors",
        key_file: Place | None = None,
        overwrite: bool = False,
        wait: bool = True,
    ) -> Operation:
        return self._start("save", wait, target=target, format=format, key_file=key_file, overwrite=overwrite)

    def add_adapter(
        self,
        name: str,
        source: Place,
        *,
        revision: str | None = None,
        key_file: Place | None = None,
        wait: bool = True,
        **draining: Unpack[Draining],
    ) -> Operation:
        """Serves a LoRA adapter under `name`, in place of any adapter of that name."""
        return self._start("adapters", wait, name=name, source=source, revision=revision, key_file=key_file, **draining)

    def remove_adapter(self, name: str, *, wait: bool = True, **draining: Unpack[Draining]) -> Operation:
        started = self._admin(f"adapters/{quote(name, safe='')}", Operation, draining, "DELETE")
        return self.wait(started.id) if wait else started

    def sleep(self, *, wait: bool = True, **draining: Unpack[Draining]) -> Operation:
        return self._start("sleep", wait, **draining)

    def wake(self, *, wait: bool = True) -> Operation:
        return self._start("wake", wait)

    def flush_cache(self, *, wait: bool = True) -> Operation:
        return self._start("flush-cache", wait)

    def rpc(self, method: str, *, wait: bool = True) -> Operation:
        return self._start("rpc", wait, method=method)

    def operation(self, operation_id: str) -> Operation:
        return self._admin(f"operations/{quote(operation_id, safe='')}", Operation)

    def cancel(self, operation_id: str, *, wait: bool = True) -> Operation:
        """Cancels a queued or running operation, and returns it once it has rolled back, with the state `failed`.

        It raises ClientError, with the status 409, if the operation has already ended or taken effect.
        """
        route = f"operations/{quote(operation_id, safe='')}?wait={wait}"
        return self._admin(route, Operation, method="DELETE")

    def operations(self) -> list[Operation]:
        """Lists the recorded operations, oldest first."""
        return self._admin("operations", dict[str, list[Operation]])["operations"]

    def wait(self, operation_id: str, on_progress: Callable[[Operation], None] = lambda _: None) -> Operation:
        pause, longest = POLL_SECONDS
        while (operation := self.operation(operation_id)).state == "running":
            on_progress(operation)
            time.sleep(pause := min(pause * 1.3, longest))
        if operation.state == "failed":
            raise OperationError(operation)
        return operation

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

    def _start(self, route: str, wait: bool, **body: object) -> Operation:
        """Sends a command to /admin/ROUTE, which the router's `AdminRoutes` handles."""
        started = self._admin(route, Operation, body)
        return self.wait(started.id) if wait else started

    def _admin(self, route: str, shape: type[T], body: object = None, method: str | None = None) -> T:
        headers = {}
        with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
            headers[USER_HEADER] = quote(getpass.getuser(), safe="@")
        try:
            return msgspec.convert(
                self._parse(b"".join(self._lines(f"/admin/{route}", self._admin_key, body, headers, method))), shape
            )
        except msgspec.ValidationError as error:
            raise ClientError(f"{self.url} gave an answer that this client cannot read: {error}.") from error

    def _lines(
        self, path: str, key: str | None, body: object, headers: dict[str, str] | None = None, method: str | None = None
    ) -> Iterator[bytes]:
        data = None if body is None else json.dumps(body, default=os.fspath).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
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
