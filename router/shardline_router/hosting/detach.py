"""Implements `shardline serve --detach`: it starts or updates a service, and returns once that serves."""

import contextlib
import logging
import secrets
import sys
import time
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from shardline_cluster.checks.probe import RANK_PACKAGES, this_release
from shardline_cluster.control.desired import rename_models, write_first_state
from shardline_cluster.control.planner import first_adapters
from shardline_cluster.control.startup import PinnedModel, find_faulty_nodes, find_nodes, first_states, pin_models
from shardline_cluster.nodes import await_release
from shardline_cluster.ray_compat import log_folder
from shardline_cluster.service import CONTROLLER, ROUTER, NameTaken, Service, node_address
from shardline_core.admin.key_file import key_path, store_key
from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_router.hosting.actor import DetachedRouter
from shardline_router.hosting.launch import (
    ALIASES,
    COMMAND_SETTINGS,
    RELEASE,
    ROUTER_SETTINGS,
    Launch,
    passed_environment,
)
from shardline_router.hosting.sockets import listen_for
from shardline_router.hosting.stop import end_router, remove_key_file, report_of, stop_service
from shardline_workers.lora.files import find_adapter, read_contents

log = logging.getLogger("shardline")

POLL_SECONDS = 0.25


class _Superseded(SetupError):
    """Says that another command has taken the service over, so this one must not remove it."""


def detach(settings: ServeSettings) -> None:
    """Starts or updates the service, and logs where it is. Call it once `connect` has run."""
    service, pinned = Service(settings.name), pin_models(settings)
    try:
        launch = _start_or_update(service, settings, pinned)
    except NameTaken:  # just now, by another command, which makes this one a second start
        launch = _start_or_update(service, settings, pinned)
    if launch.key_file:
        log.info("The admin key is in %s", key_path(launch.port))
    log.info("The service %s is at %s. Its log is %s on node %s", launch.name, launch.url, launch.log_file, launch.node)


def _start_or_update(service: Service, settings: ServeSettings, pinned: list[PinnedModel]) -> Launch:
    old = _running(service)
    launch = _launch(settings, pinned, _choose_ports(settings, old), old)
    changed = {name for name, value in launch.identity.items() if old and old.identity.get(name) != value}

    if old and not changed:
        log.info("The service %s already has these settings", service.name)
        _store_key(launch := old)
        _await_serving(service, launch, _log_lines(launch))
    elif old and not settings.replace:
        raise SetupError(
            f"The service {service.name} is already running at {old.url}, and differs in {_flags(changed)}. "
            "Pass --replace to change it, or --name to start another."
        )
    elif old and old.node != launch.node:
        raise SetupError(f"The service {service.name} is on node {old.node}. Replace it there, or stop it first.")
    elif old and changed <= ROUTER_SETTINGS and service.read("has_served"):
        rename_models(service, settings)
        log.info("Replacing the router for %s. The replicas stay", _flags(changed))
        end_router(service)
        remove_key_file(old)
        _store_key(launch)
        lines = _log_lines(launch)
        service.start_router(DetachedRouter, msgspec.json.encode(launch))
        _await_serving(service, launch, lines)
    else:
        _start(service, settings, pinned, launch, changed)
    return launch


def _running(service: Service) -> Launch | None:
    """Returns the running service's launch. One that has failed, or was left half stopped, does not count."""
    report = report_of(service)
    if not report and service.has(ROUTER):
        raise SetupError(
            f"The service {service.name} exists, and its router does not answer. Is its node lost? "
            f"To start it anew, first run: shardline service stop {service.name}"
        )
    return report.launch if report and report.state not in ("failed", "stopped", "stopping") else None


def _start(
    service: Service,
    settings: ServeSettings,
    pinned: list[PinnedModel],
    launch: Launch,
    changed: set[str],
) -> None:
    """Starts a service. Any that it replaces serves until the new model is pinned and the nodes have passed checks."""
    if changed:
        find_faulty_nodes(settings, pinned)
        log.info("Replacing the service %s for %s", service.name, _flags(changed))
    if service.has(ROUTER) or service.has(CONTROLLER):
        stop_service(service)
        await_release()
    service.forget()  # whatever a stop that was cut short has left
    first = first_states(settings, pinned, find_nodes(settings, pinned))
    lines = _log_lines(launch)
    service.start_router(DetachedRouter, msgspec.json.encode(launch))
    try:
        _store_key(launch)
        write_first_state(service, first)
        _await_serving(service, launch, lines)
    except _Superseded:
        raise
    except BaseException:
        service.remove()
        remove_key_file(launch)
        raise


def _choose_ports(settings: ServeSettings, old: Launch | None) -> tuple[int, int | None]:
    """Returns the HTTP and gRPC ports. Raises SetupError unless each is free, or is the service's own."""
    held = {old.port, old.grpc_port} - {None} if old else set()
    held |= {old.settings["trainer_port"]} - {0} if old and old.settings.get("trainer_routes") else set()
    port, grpc_port = settings.port, settings.grpc_port
    if old:
        port, grpc_port = port or old.port, (old.grpc_port or 0) if grpc_port == 0 else grpc_port
    free = replace(settings, port=0 if port in held else port, grpc_port=None if grpc_port in held else grpc_port)
    free = replace(free, trainer_port=0 if free.trainer_port in held else free.trainer_port)
    with contextlib.closing(listen_for(free)) as sockets:
        return port or sockets.port, sockets.grpc[0].getsockname()[1] if sockets.grpc else grpc_port


def _launch(
    settings: ServeSettings, pinned: list[PinnedModel], ports: tuple[int, int | None], old: Launch | None
) -> Launch:
    generated = old.admin_key if old and old.key_file else secrets.token_urlsafe(32)
    first, *others = identities = list(map(_identity, pinned))
    # A setting in which the models differ is a list, so a one-model service has the identity that it always had.
    identity = {
        name: value if all(each[name] == value for each in others) else [each[name] for each in identities]
        for name, value in first.items()
    }
    identity["model"] = [each["model"] for each in identities] if others else first["model"]
    identity[RELEASE] = str(this_release(("shardline", "shardline_router", *RANK_PACKAGES)))
    planned = {"chat_template": None, "adapters": None}  # the plan has those
    models = tuple(replace(each, **planned) for each in settings.models)
    launch = Launch(
        name=settings.name,
        settings=msgspec.to_builtins(replace(settings, models=models, **planned)),
        identity=identity,
        node=node_address(),
        port=ports[0],
        grpc_port=ports[1],
        admin_key=settings.admin_key or generated,
        key_file=None if settings.admin_key else str(key_path(ports[0])),
        log_file=str(log_folder() / f"shardline-{settings.name}.log"),
        folder=str(Path.cwd()),
        environment=passed_environment(),
    )
    return msgspec.json.decode(msgspec.json.encode(launch), type=Launch)  # to equal the one that its router reports


def _identity(pinned: PinnedModel) -> dict[str, Any]:
    """Returns one model's settings, with files as their contents."""
    settings = pinned.settings
    return {name: value for name, value in asdict(settings).items() if name not in COMMAND_SETTINGS} | {
        "model": _digest(pinned.model.weights.source.identity, sorted(pinned.model.files.items())),
        "adapters": {name: _adapter_digest(source) for name, source in first_adapters(settings).items()},
        "chat_template": _digest(pinned.template),
        **({"calibrate": pinned.calibration.digest({}).hex()} if pinned.calibration else {}),
        "served_model_name": settings.model_name,
        ALIASES: settings.served_model_name[1:],
    }


def _adapter_digest(source: str) -> str:
    found = find_adapter(source)
    return _digest(read_contents(found.origin, found.names).hashes, sorted(found.tokenizer.items()))


def _digest(*parts: Any) -> str:
    return sha256(msgspec.msgpack.encode(parts)).hexdigest()


def _flags(names: set[str]) -> str:
    """Lists settings by their flags, and never with their values, since some are keys."""
    special = {"model": "MODEL or its files", RELEASE: RELEASE, ALIASES: ALIASES}
    return ", ".join(special.get(name) or "--" + name.replace("_", "-") for name in sorted(names))


def _store_key(launch: Launch) -> None:
    if launch.key_file:
        store_key(launch.port, launch.admin_key)


def _await_serving(service: Service, launch: Launch, lines: Iterator[str]) -> None:
    """Waits until the service serves, and shows the router's log meanwhile."""
    while True:
        report = report_of(service)
        sys.stderr.write(next(lines))
        if not service.has(ROUTER) or (report and (report.launch != launch or report.state in ("stopping", "stopped"))):
            raise _Superseded(f"Another command stopped or replaced the service {launch.name} before it served.")
        if report and report.error:
            raise SetupError(report.error)
        if report and report.state in ("serving", "asleep"):
            return
        time.sleep(POLL_SECONDS)


def _log_lines(launch: Launch) -> Iterator[str]:
    """Gives, each time, what the router's log has gained. It begins at the log's end as it is now."""
    path = Path(launch.log_file)

    def read(offset: int) -> Iterator[str]:
        while True:
            data = b""
            with contextlib.suppress(OSError), path.open("rb") as file:
                file.seek(offset)
                data = b"".join(line for line in file if line.endswith(b"\n"))
            offset += len(data)
            yield data.decode(errors="replace")

    return read(path.stat().st_size if path.exists() else 0)
