"""Asks a running service how it is, and stops it. Import it only once `connect` has run."""

import contextlib
import time
from pathlib import Path

import msgspec

from shardline_cluster.service import ANSWER_SECONDS, ROUTER, Service
from shardline_router.hosting.launch import Launch, ServiceReport


def report_of(service: Service, drain: bool = False) -> ServiceReport | None:
    """Returns the service's report, or None if it has no router that answers."""
    answer = service.ask_router(drain)
    return msgspec.json.decode(answer, type=ServiceReport) if answer else None


def end_router(service: Service, drain: bool = True) -> Launch | None:
    """Ends the router, after its open requests have had --shutdown-seconds to finish. The replicas stay."""
    report = first = report_of(service, drain=True)
    if first and drain:
        deadline = time.monotonic() + first.launch.settings["shutdown_seconds"] + ANSWER_SECONDS
        while report and report.state not in ("stopped", "failed") and time.monotonic() < deadline:
            time.sleep(0.1)
            report = report_of(service, drain=True)
    service.end(ROUTER)
    service.end_routers()
    return first.launch if first else None


def stop_service(service: Service, drain: bool = True) -> None:
    launch = end_router(service, drain)
    service.remove()
    if launch:
        remove_key_file(launch)


def remove_key_file(launch: Launch) -> None:
    """Removes the launch's admin key file, unless it holds another server's key, as it may on another node."""
    with contextlib.suppress(OSError):
        if launch.key_file and Path(launch.key_file).read_text() == launch.admin_key:
            Path(launch.key_file).unlink()
