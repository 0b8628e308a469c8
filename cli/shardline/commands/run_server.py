"""`shardline serve`: checks the flags, and runs the server in the foreground or detaches it."""

import signal
from pathlib import Path

from msgspec.structs import replace

from shardline.commands.progress import Bars
from shardline.inputs.flags import check_key
from shardline_cluster.connection import connect
from shardline_cluster.state import ReplicaLimits
from shardline_core.errors import SetupError
from shardline_core.kv_store.spec import KvStoreSpec
from shardline_core.settings import DEFAULT_SERVICE, ServeSettings
from shardline_router.api_keys.keyring import Keyring
from shardline_router.hosting import foreground
from shardline_router.hosting.launch import check_name
from shardline_router.images.fetcher import parse_domains
from shardline_router.logs import TextLines
from shardline_router.processing.defaults import RequestDefaults
from shardline_router.protocols.cors import parse_origins
from shardline_router.server import load_grpc
from shardline_router.tls import load_tls


def run_server(settings: ServeSettings) -> None:
    check_key("--api-key", settings.api_key)
    check_key("--admin-key", settings.admin_key)
    # A detached router has another working folder. Links stay as they are, since Kubernetes swaps them.
    for name in ("api_keys_file", "ssl_certfile", "ssl_keyfile", "state_dir"):
        if (path := getattr(settings, name)) is not None:
            settings = replace(settings, **{name: str(Path(path).expanduser().absolute())})
    # The router makes these again. A mistake in one is reported here, before the model loads.
    Keyring(settings.api_key, settings.api_keys_file)
    for each in settings.deployments:
        RequestDefaults(each)
        KvStoreSpec.of(each)
        try:
            ReplicaLimits.parse(each.replicas)
        except ValueError as error:
            raise SetupError(f"--replicas {each.replicas} is not valid: {error}.") from None
    load_tls(settings)
    parse_origins(settings.allowed_origins)
    parse_domains(settings.allowed_media_domains)
    if settings.grpc_port is not None:
        load_grpc()
    TextLines.shows_models = len(settings.models) > 1
    if settings.detach:
        _detach(settings)
    elif settings.replace or settings.name != DEFAULT_SERVICE:
        raise SetupError(f"{'--replace' if settings.replace else '--name'} is for a detached service. Add --detach.")
    else:
        with Bars() as bars:
            foreground.serve(settings, bars if bars.visible else None)


def _detach(settings: ServeSettings) -> None:
    check_name(settings.name)
    if not settings.ray_address:
        raise SetupError(
            "--detach needs a Ray cluster that outlives this command. Add --ray-address auto, or HOST:PORT."
        )
    with connect(settings.ray_address):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a service which has yet to serve is removed
        from shardline_router.hosting.detach import detach

        detach(settings)
