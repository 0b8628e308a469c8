"""Defines what a detached router is started with, and what it reports.

Both travel as JSON, so that a newer Shardline can still see and replace an older one's service.
"""

import os
import re
from typing import Any, Literal

import msgspec
from msgspec import Struct

from shardline_core.errors import SetupError
from shardline_core.settings import ServeSettings
from shardline_core.wire import Address
from shardline_router.hosting.sockets import EVERYWHERE, url_of

# What the controller needs of the shell that started the server, to read the models that `admin load` names.
PASSED_VARIABLES = re.compile(
    r"(HF|HUGGING_?FACE|TRANSFORMERS|AWS|S3|SHARDLINE_STORAGE|SSL_CERT)_.*|(?i:(https?|all|no)_proxy)"
    r"|HOME|XDG_CACHE_HOME|TMPDIR|NETRC|(REQUESTS|CURL)_CA_BUNDLE"
)
RELEASE, ALIASES = "Shardline's version", "the model's aliases"  # two entries of an identity that are no settings
# These say how to start the service, and not what it is.
COMMAND_SETTINGS = {"detach", "name", "replace", "ray_address", "wait_for_nodes", "skip_faulty_nodes"}
# A change of these needs only a new router.
ROUTER_SETTINGS = {
    *("host", "port", "grpc_port", "allowed_origins", "api_key", "admin_key", "allow_anonymous", "served_model_name"),
    *("routing", "max_queue", "failover_seconds", "scale_down_seconds", "shutdown_seconds"),
    *("log_format", "log_requests", "api_keys_file", "state_dir", "ssl_certfile", "ssl_keyfile", "strict_requests"),
    *("generation_config", "override_generation_config", "default_chat_template_kwargs", "seed", ALIASES),
    *("routers", "logprobs_mode", "omit_event_ids", "trainer_routes", "trainer_host", "trainer_port"),
}


class Launch(Struct, frozen=True, kw_only=True):
    """Holds a router's settings.

    It has keys, so it is an actor's argument: Ray puts the environment on a command line.
    """

    name: str
    settings: dict[str, Any]
    identity: dict[str, Any]  # what a second start is compared by: the settings, with files as their contents
    node: str
    port: int  # these two were chosen once, if the settings say 0
    grpc_port: int | None
    admin_key: str
    key_file: str | None  # if the key was generated
    log_file: str
    folder: str
    environment: dict[str, str]

    def __repr__(self) -> str:
        return f"Launch({self.name})"

    def serve_settings(self) -> ServeSettings:
        chosen = {"port": self.port, "grpc_port": self.grpc_port, "admin_key": self.admin_key}
        return msgspec.convert(self.settings | chosen, ServeSettings)

    @property
    def url(self) -> str:
        host = self.node if self.settings["host"] in EVERYWHERE else self.settings["host"]
        return url_of(host, self.port, bool(self.settings.get("ssl_certfile")))


MEMBERS = "routers' launch"  # the ledger's entry for a `MemberLaunch`


class MemberLaunch(Struct, frozen=True):
    """Holds what each of several routers is started with. A coordinator writes it anew whenever it starts."""

    settings: ServeSettings  # with the ports that were chosen
    folder: str
    environment: dict[str, str]
    hub: Address  # these two are the coordinator's private ports
    http: Address

    def __repr__(self) -> str:
        return "MemberLaunch()"


State = Literal["starting", "serving", "asleep", "recovering", "stopping", "stopped", "failed"]


class ServiceReport(Struct, frozen=True, kw_only=True):
    """Describes a service for `shardline service`."""

    launch: Launch
    state: State
    pid: int
    error: str | None = None
    models: dict[str, str] = {}  # each one's status, by name
    version: str | None = None  # of the first model's weights
    replicas: dict[str, str] = {}  # each one's state, by its id or with several models by MODEL/ID
    node_faults: list[str] = []
    routers: list[dict[str, Any]] = []  # if there are several, and then `pid` is their coordinator's


def passed_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if PASSED_VARIABLES.fullmatch(name)}


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name):
        raise SetupError(
            "A service's name has up to 63 letters, digits, dots, dashes and underscores, and begins with a letter or "
            f"digit; got {name[:80]!r}."
        )
