"""Administers a running server and chats with it, through blocking HTTP calls."""

import contextlib
import getpass
import ipaddress
import json
import os
import socket
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from shardline.stream_progress import StreamProgress
from shardline_core.admin.key_file import stored_key
from shardline_core.admin.record import USER_HEADER, Operation
from shardline_core.errors import SetupError

if TYPE_CHECKING:  # these import torch
    from shardline_workers.checkpoints.formats.tensor_stream import NamedTensors
    from shardline_workers.rank.weight_transfer import WeightSender

DEFAULT_URL = "http://127.0.0.1:8000"
POLL_SECONDS = (0.01, 0.25)  # at first, and at most
BROKEN_POLLS = 3  # in a row, which a wait for an operation outlasts
STREAM_BYTES = 4 << 20
_RESUMED_ROUTES = ("/v1/chat/completions", "/v1/completions")

T = TypeVar("T")
Place = str | os.PathLike[str]


class ClientError(Exception):
    """Reports that the server was unreachable or refused. `status` is set if it answered with an HTTP error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Interrupted(ClientError):
    """Reports that a server took a request, and was lost before it had answered in full."""


class OperationError(ClientError):
    """Reports that an operation failed or was cancelled, and that the server serves what it did before."""

    def __init__(self, operation: Operation) -> None:
        super().__init__(operation.error.message if operation.error else f"{operation.id} failed.")
        self.operation = operation


class Draining(TypedDict, total=False):
    drain_seconds: float  # for a replica's running requests to end, or the change rolls back
    force: bool  # end those requests instead
    timeout_seconds: float | None  # for the whole operation, or it is cancelled


class Change(Draining, total=False):
    model: str | None  # the name or an alias of the model to change
    in_flight: Literal["finish", "continue"] | None  # whether open requests end on the old weights, or go on under new


class Client:
    """Administers a server and chats with it.

    A key that is not given comes from SHARDLINE_API_KEY or SHARDLINE_ADMIN_KEY, unless a local server generated one.

    A method that starts an operation returns it once it is done, or raises OperationError. With `wait=False` it returns
    at once; pass the id to `wait`, `operation` or `cancel`. Paths are the server's.

    Where a server has several models, `model` says which one a call is for. The default is the first.

    A stream that breaks off goes on from whichever router answers at `url` within `resume_seconds`.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        api_key: str | None = None,
        admin_key: str | None = None,
        resume_seconds: float = 30,
    ) -> None:
        self._resume_seconds = resume_seconds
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
        self._sender: WeightSender | None = None

    def status(self, model: str | None = None) -> dict[str, Any]:
        """Describes the server and one model, and under `models` all of them."""
        return self._admin("status" if model is None else f"status?model={quote(model, safe='')}", dict[str, Any])

    def models(self) -> list[dict[str, Any]]:
        """Describes every model, whether or not it has replicas now."""
        return list(self.status()["models"])

    def add_model(
        self, name: str, source: Place, *, wait: bool = True, timeout_seconds: float | None = None, **settings: Any
    ) -> Operation:
        """Serves another model under `name`. `settings` are a model's flags of `serve`, such as replicas="0:2"."""
        return self._start("models", wait, name=name, source=source, timeout_seconds=timeout_seconds, **settings)

    def remove_model(self, name: str, *, wait: bool = True, **draining: Unpack[Draining]) -> Operation:
        """Stops serving a model and its adapters, once their open requests have ended."""
        return self._start(f"models/{quote(name, safe='')}", wait, "DELETE", **draining)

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
        **change: Unpack[Change],
    ) -> Operation:
        places = {"source": source, "key_file": key_file, "tokenizer": tokenizer, "model_config": model_config}
        reading = {"revision": revision, "hf_overrides": hf_overrides, "load_format": load_format, "readers": readers}
        return self._start("load", wait, **places, **reading, **change)

    def update_weights(
        self,
        named_tensors: "NamedTensors",
        *,
        transport: Literal["auto", "stream", "nccl"] = "auto",
        wait: bool = True,
        **change: Unpack[Change],
    ) -> Operation:
        """Serves a trainer's weights, as `named_parameters()` or `state_dict()` gives them. It needs torch.

        With "auto" they go through shared memory to a server on this host, and as a stream to any other. "nccl"
        broadcasts them from their GPU, or by gloo if they are on a CPU. The trainer may change them once it returns.
        """
        from shardline_workers.checkpoints.formats.tensor_stream import stream_pieces

        def post(body: Iterator[bytes | memoryview] | None = None, **query: object) -> Operation:
            given = {name: value for name, value in (query | change).items() if value is not None}
            return self._admin(f"weights?{urlencode(given)}", Operation, body, "POST")

        if transport not in ("auto", "stream", "nccl"):
            raise ClientError(f"transport must be auto, stream or nccl; got {transport!r}.")
        try:
            if transport == "nccl":
                started = post(memory=self._broadcast(named_tensors))
            elif transport == "auto" and self.is_local and sys.platform == "linux":
                started = _through_memory(stream_pieces(named_tensors), post)
            else:
                self.status(change.get("model"))  # a refusal in the middle of a body would show as a broken connection
                started = post(stream_pieces(named_tensors))
        except SetupError as error:
            raise ClientError(str(error)) from error
        if not wait:
            return started
        operation = self._admin(f"operations/{started.id}?wait=true", Operation)  # polling would see the end late
        return operation if operation.state == "done" else self.wait(started.id)

    def _broadcast(self, named_tensors: "NamedTensors") -> str:
        """Returns the handle of the server's memory to which the tensors went. The group is kept for the next time."""
        from shardline_workers.checkpoints.formats.tensor_stream import float_tensors
        from shardline_workers.rank.weight_transfer import WeightSender, device_id

        if not (first := next(tensors := float_tensors(named_tensors), None)):
            raise ClientError("The update has no tensors.")
        sender, self._sender, device = self._sender, None, first[1].device  # one that fails is of no more use
        query = urlencode({"device": device_id(device), "store": sender.store_path if sender else ""})
        store = self._admin(f"weights/receiver?{query}", dict[str, str], method="POST")["store"]
        sender = sender if sender and sender.store_path == store else WeightSender(store, device)
        handle, self._sender = sender.send(chain([first], tensors)), sender
        return handle

    def quantize(
        self, scheme: str, *, calibrate: str | None = None, wait: bool = True, **change: Unpack[Change]
    ) -> Operation:
        """`calibrate` is "auto", or a text or JSONL file that the server can read."""
        return self._start("quantize", wait, scheme=scheme, calibrate=calibrate, **change)

    def reshard(
        self, tp: int | None = None, *, pp: int | None = None, wait: bool = True, **change: Unpack[Change]
    ) -> Operation:
        """Changes the TP size, the number of pipeline stages, or both. One that is not given stays as it is."""
        return self._start("reshard", wait, tp=tp, pp=pp, **change)

    def scale(self, replicas: int | str, *, wait: bool = True, **change: Unpack[Change]) -> Operation:
        """Sets the number of replicas, or a range to autoscale in, such as "1:4". With "0:4" it starts on demand."""
        return self._start("scale", wait, replicas=replicas, **change)

    def rollback(self, *, wait: bool = True, **change: Unpack[Change]) -> Operation:
        return self._start("rollback", wait, **change)

    def save(
        self,
        target: Place,
        *,
        format: Literal["safetensors", "tensorizer"] = "safetensors",
        key_file: Place | None = None,
        overwrite: bool = False,
        model: str | None = None,
        wait: bool = True,
    ) -> Operation:
        return self._start(
            "save", wait, target=target, format=format, key_file=key_file, overwrite=overwrite, model=model
        )

    def add_adapter(
        self,
        name: str,
        source: Place,
        *,
        revision: str | None = None,
        key_file: Place | None = None,
        wait: bool = True,
        **change: Unpack[Change],
    ) -> Operation:
        """Serves a LoRA adapter under `name`, in place of any adapter of that name."""
        return self._start("adapters", wait, name=name, source=source, revision=revision, key_file=key_file, **change)

    def remove_adapter(self, name: str, *, wait: bool = True, **change: Unpack[Change]) -> Operation:
        return self._start(f"adapters/{quote(name, safe='')}", wait, "DELETE", **change)

    def sleep(self, *, wait: bool = True, **change: Unpack[Change]) -> Operation:
        return self._start("sleep", wait, **change)

    def wake(self, *, model: str | None = None, wait: bool = True) -> Operation:
        return self._start("wake", wait, model=model)

    def pause(self, *, model: str | None = None, wait: bool = True) -> Operation:
        """Stops generating until `resume`. Open requests are kept, and new ones wait."""
        return self._start("pause", wait, model=model)

    def resume(self, *, model: str | None = None, wait: bool = True) -> Operation:
        return self._start("resume", wait, model=model)

    def flush_cache(self, *, model: str | None = None, wait: bool = True) -> Operation:
        return self._start("flush-cache", wait, model=model)

    def rpc(self, method: str, *, model: str | None = None, wait: bool = True) -> Operation:
        return self._start("rpc", wait, method=method, model=model)

    def operation(self, operation_id: str) -> Operation:
        return self._admin(f"operations/{quote(operation_id, safe='')}", Operation)

    def cancel(self, operation_id: str, *, wait: bool = True) -> Operation:
        """Cancels a queued or running operation, and returns it once it has rolled back, with the state `failed`.

        It raises ClientError, with the status 409, if the operation has already ended or taken effect.
        """
        route = f"operations/{quote(operation_id, safe='')}?wait={wait}"
        return self._admin(route, Operation, method="DELETE")

    def operations(self, model: str | None = None) -> list[Operation]:
        """Lists the recorded operations, oldest first: all of them, or one model's."""
        recorded = self._admin("operations", dict[str, list[Operation]])["operations"]
        if model is not None and all(each.model != model for each in recorded):  # a removed model has no status
            model = self.status(model)["model"]
        return [each for each in recorded if model in (None, each.model)]

    def wait(self, operation_id: str, on_progress: Callable[[Operation], None] = lambda _: None) -> Operation:
        pause, longest = POLL_SECONDS
        while (operation := self._poll(operation_id)).state == "running":
            on_progress(operation)
            time.sleep(pause := min(pause * 1.3, longest))
        if operation.state == "failed":
            raise OperationError(operation)
        return operation

    def chat_models(self) -> list[str]:
        """Lists the names that `chat` takes as `model`. It needs no admin key."""
        listed = self._parse(b"".join(self._lines("/v1/models", self._api_key, None)))
        return [each["id"] for each in listed.get("data", ()) if each.get("task", "generate") == "generate"]

    def chat(self, messages: list[dict[str, str]], **parameters: Any) -> Iterator[str]:
        """Yields the answer's text as it comes. `parameters` are those of /v1/chat/completions."""
        for chunk in self.stream("/v1/chat/completions", messages=messages, **parameters):
            yield "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])

    def stream(self, route: str, /, **body: Any) -> Iterator[dict[str, Any]]:
        """Yields the chunks of /v1/chat/completions or /v1/completions, and resumes them if the router is lost."""
        if route not in _RESUMED_ROUTES:
            raise ClientError(f"route must be {' or '.join(_RESUMED_ROUTES)}; got {route!r}.")
        progress = StreamProgress(body, self._resume_seconds)
        while True:
            try:
                for data in progress.events(self._lines(route, self._api_key, progress.body, progress.headers)):
                    if data == b"[DONE]":
                        return
                    if error := (chunk := self._parse(data)).get("error"):
                        raise (_Interrupted if error.get("code") == "shutting_down" else ClientError)(error["message"])
                    progress.note(chunk)
                    yield chunk
                raise _Interrupted(f"{self.url} ended the stream before the answer was complete.")
            except ClientError as error:
                if (pause := progress.pause(isinstance(error, _Interrupted), _is_passing(error))) is None:
                    raise
            time.sleep(pause)

    def _poll(self, operation_id: str) -> Operation:
        """Asks again if the connection breaks, since an operation outlives a router and any other knows of it."""
        for _ in range(BROKEN_POLLS):
            with contextlib.suppress(_Interrupted):
                return self.operation(operation_id)
        return self.operation(operation_id)

    def _start(self, route: str, wait: bool, verb: str = "POST", /, **body: object) -> Operation:
        """Sends a command to /admin/ROUTE, which the router's `AdminRoutes` handles."""
        started = self._admin(route, Operation, {name: v for name, v in body.items() if v is not None}, verb)
        return self.wait(started.id) if wait else started

    def _admin(self, route: str, shape: type[T], body: object = None, method: str | None = None) -> T:
        headers = {}
        with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
            headers[USER_HEADER] = quote(getpass.getuser(), safe="@")
        call = partial(self._lines, f"/admin/{route}", self._admin_key, body, headers, method)
        try:
            data = b"".join(call())
        except _Interrupted:
            if body is not None or method:
                raise
            data = b"".join(call())  # a read is safe to repeat, and another router may answer it
        try:
            return msgspec.convert(self._parse(data), shape)
        except msgspec.ValidationError as error:
            raise ClientError(f"{self.url} gave an answer that this client cannot read: {error}.") from error

    def _lines(
        self, path: str, key: str | None, body: object, headers: dict[str, str] | None = None, method: str | None = None
    ) -> Iterator[bytes]:
        data = body if body is None or isinstance(body, Iterator) else json.dumps(body, default=os.fspath).encode()
        request = urllib.request.Request(self.url + path, data, headers or {}, method=method)
        request.add_header(
            "Content-Type", "application/octet-stream" if isinstance(body, Iterator) else "application/json"
        )
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
        try:
            with self._opener.open(request) as response:
                _keep_alive(response.fileno())
                yield from response
        except urllib.error.HTTPError as error:
            raise ClientError(_refusal(error), error.code) from error
        except (OSError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            connected = isinstance(reason, ConnectionResetError | BrokenPipeError) or reason is error
            message = f"No answer from {self.url} ({reason}). Is `shardline serve` running there?"
            raise (_Interrupted if connected else ClientError)(message) from error

    def _parse(self, data: bytes) -> Any:
        try:
            return json.loads(data)
        except ValueError as error:
            raise ClientError(f"{self.url} did not answer in JSON. Is it a Shardline server?") from error


def _through_memory(pieces: Iterator[bytes | memoryview], post: Callable[..., Operation]) -> Operation:
    """Hands the server shared memory, or streams that if it is in another container or behind a tunnel."""
    from shardline_core.storage.memory_file import MemoryFile

    with MemoryFile.create() as memory:
        for piece in pieces:
            memory.write(piece)
        memory.seal()
        try:
            return post(memory=memory.handle)
        except ClientError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                raise
        with memory.path.open("rb") as file:
            return post(iter(partial(file.read, STREAM_BYTES), b""))


def _keep_alive(descriptor: int) -> None:
    """Has the kernel break a connection whose other host has vanished, which would otherwise be read for ever."""
    with contextlib.suppress(OSError, AttributeError), socket.socket(fileno=os.dup(descriptor)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 2), (socket.TCP_KEEPCNT, 5):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _is_passing(error: ClientError) -> bool:
    """Says whether a router that is restarting, or a load balancer in front of it, may answer so."""
    return error.status in (429, 502, 503, 504) if error.status else isinstance(error.__cause__, OSError)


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
