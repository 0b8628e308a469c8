"""Takes the server's port before anything slow happens, so that a busy one is reported at once."""

import contextlib
import errno
import ipaddress
import os
import re
import resource
import socket
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings

BACKLOG = 4096
EVERYWHERE = ("", "0.0.0.0", "::")

# Several routers `share` a port, and the kernel divides its connections among them. Their coordinator `hold`s it
# without listening, so that no other server can take it while they start.
Use = Literal["own", "share", "hold"]


class Sockets(NamedTuple):
    """Holds the listening sockets for HTTP, gRPC and the trainer routes."""

    http: list[socket.socket]
    grpc: list[socket.socket]
    trainer: list[socket.socket]

    @property
    def port(self) -> int:
        return int(self.http[0].getsockname()[1])

    @property
    def ports(self) -> dict[str, int]:
        """Gives the settings that name these very ports."""
        sockets = {"port": self.http, "grpc_port": self.grpc, "trainer_port": self.trainer}
        return {name: each[0].getsockname()[1] for name, each in sockets.items() if each}

    def close(self) -> None:
        for each in (*self.http, *self.grpc, *self.trainer):
            each.close()


def take_ports(settings: ServeSettings) -> Sockets:
    """Listens for a lone router. For several, it checks that the ports are free, and then holds them."""
    sockets = listen_for(settings)
    if settings.routers == 1:
        return sockets
    with contextlib.closing(sockets):
        chosen = replace(settings, **sockets.ports)
    return listen_for(chosen, "hold")


def listen_for(settings: ServeSettings, use: Use = "own") -> Sockets:
    host, loopback_only = settings.host, not (settings.api_key or settings.api_keys_file or settings.allow_anonymous)
    http = listen(host, settings.port, loopback_only, use)
    # gRPC makes its own sockets, so a shared one that listened here would lose the connections that it was given.
    grpc_use: Use = "own" if use == "own" else "hold"
    grpc = (
        [] if settings.grpc_port is None else listen(host, settings.grpc_port, loopback_only, grpc_use, "--grpc-port")
    )
    if not settings.trainer_routes:
        return Sockets(http, grpc, [])
    trainer = listen(settings.trainer_host, settings.trainer_port, False, "own", "--trainer-port", "--trainer-host")
    return Sockets(http, grpc, trainer)


def listen(
    host: str, port: int, loopback_only: bool, use: Use = "own", flag: str = "--port", host_flag: str = "--host"
) -> list[socket.socket]:
    """Returns a listening socket for each address of `host`, all on one port."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{host_flag} {host} is not an address or a known name.") from error
    addresses = dict.fromkeys((family, str(address[0])) for family, _, _, _, address in found)
    if loopback_only and not all(ipaddress.ip_address(address).is_loopback for _, address in addresses):
        raise SetupError(
            f"--host {host} lets other machines in. Set --api-key or --api-keys-file, or pass --allow-anonymous."
        )

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # the usual 1,024 are fewer than a replica's queue
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sockets: list[socket.socket] = []
    for family, address in addresses:
        try:
            sockets.append(_open(family, address, port, use))
            port = sockets[0].getsockname()[1]
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(f"Port {port} on {host} is already in use. Choose another with {flag}.") from error
            reason = error.strerror  # a name may list an address, such as ::1, that the machine lacks
    if not sockets:
        raise SetupError(f"Cannot listen on {host}, port {port}: {reason}.")
    return sockets


def claim_port(port: int, server: str) -> socket.socket:
    """Marks a shared port as one server's on this machine, for as long as the result is open, or raises SetupError.

    The kernel would let the routers of two servers share a port, and their clients. The mark is an abstract socket.
    """
    prefix, owner = f"shardline-port-{port}-", sha256(server.encode()).hexdigest()[:16]
    (mark := socket.socket(socket.AF_UNIX)).bind(f"\0{prefix}{owner}-{os.getpid()}")
    if set(re.findall(rf"@{prefix}(\w+)-", Path("/proc/net/unix").read_text(errors="replace"))) - {owner}:
        mark.close()
        raise SetupError(f"Port {port} is in use by another server's router. Choose another with --port.")
    return mark


def _open(family: socket.AddressFamily, address: str, port: int, use: Use) -> socket.socket:
    if use != "hold":
        return socket.create_server((address, port), family=family, backlog=BACKLOG, reuse_port=use == "share")
    held = socket.socket(family)
    try:
        if family == socket.AF_INET6:
            held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        for option in (
            socket.SO_REUSEPORT,
            socket.SO_REUSEADDR,
        ):  # the second, for an earlier server's closed connections
            held.setsockopt(socket.SOL_SOCKET, option, 1)
        held.bind((address, port))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError:
        held.close()
        raise
    return held


def is_loopback(sockets: list[socket.socket]) -> bool:
    return all(ipaddress.ip_address(each.getsockname()[0]).is_loopback for each in sockets)


def url_of(host: str, port: int, tls: bool) -> str:
    return ("https://" if tls else "http://") + (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
