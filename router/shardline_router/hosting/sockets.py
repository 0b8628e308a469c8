"""Takes the server's port before anything slow happens, so that a busy one is reported at once."""

import contextlib
import errno
import ipaddress
import resource
import socket
from typing import NamedTuple

from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings

BACKLOG = 4096


class Sockets(NamedTuple):
    """Holds the listening sockets for HTTP, gRPC and the trainer routes."""

    http: list[socket.socket]
    grpc: list[socket.socket]
    trainer: list[socket.socket]

    @property
    def port(self) -> int:
        return int(self.http[0].getsockname()[1])

    def close(self) -> None:
        for each in (*self.http, *self.grpc, *self.trainer):
            each.close()


def listen_for(settings: ServeSettings) -> Sockets:
    host, loopback_only = settings.host, not (settings.api_key or settings.api_keys_file or settings.allow_anonymous)
    http = listen(host, settings.port, loopback_only)
    grpc = [] if settings.grpc_port is None else listen(host, settings.grpc_port, loopback_only, "--grpc-port")
    if not settings.trainer_routes:
        return Sockets(http, grpc, [])
    trainer = listen(settings.trainer_host, settings.trainer_port, False, "--trainer-port", "--trainer-host")
    return Sockets(http, grpc, trainer)


def listen(
    host: str, port: int, loopback_only: bool, flag: str = "--port", host_flag: str = "--host"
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
            sockets.append(socket.create_server((address, port), family=family, backlog=BACKLOG))
            port = sockets[0].getsockname()[1]
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise SetupError(f"Port {port} on {host} is already in use. Choose another with {flag}.") from error
            reason = error.strerror  # a name may list an address, such as ::1, that the machine lacks
    if not sockets:
        raise SetupError(f"Cannot listen on {host}, port {port}: {reason}.")
    return sockets


def is_loopback(sockets: list[socket.socket]) -> bool:
    return all(ipaddress.ip_address(each.getsockname()[0]).is_loopback for each in sockets)


def url_of(host: str, port: int, tls: bool) -> str:
    return ("https://" if tls else "http://") + (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
