"""Serves the routes that report the server's state to probes and operators."""

import asyncio

import msgspec
from aiohttp import web
from msgspec.structs import asdict
from prometheus_client import generate_latest

from shardline_cluster.state import ReplicaState
from shardline_core.messages import Load
from shardline_core.settings import ServeSettings
from shardline_router.frontend import Frontend
from shardline_router.metrics.exposition import CONTENT_TYPE, Exposition, KeyUsage, RouterLoad
from shardline_router.protocols.replies import json_response


class StatusRoutes(msgspec.Struct, frozen=True):
    """Serves /live, /health, /metrics and /admin/status."""

    settings: ServeSettings
    frontend: Frontend

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/live", self._live),
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get("/admin/status", self._status),
        ]

    async def _live(self, _: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _health(self, _: web.Request) -> web.Response:
        self.frontend.check_ready()
        return json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        frontend, fleet = self.frontend, self.frontend.fleet
        loads = {each.id: fleet.load(each.id) or Load() for each in fleet.state.replicas}
        up = [fleet.is_up(each) for each in fleet.state.replicas]
        keys, fault = self._key_usage(), frontend.keyring.fault is not None
        exposition = Exposition(frontend.name, fleet.state, loads, up, fleet.meters, self._router_load(), keys, fault)
        text = await asyncio.to_thread(generate_latest, exposition)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    async def _status(self, _: web.Request) -> web.Response:
        return json_response(self.describe())

    def describe(self) -> dict[str, object]:
        """Returns the body of /admin/status."""
        fleet = self.frontend.fleet
        return {
            "model": self.frontend.name,
            "routing": self.settings.routing,
            "max_queue": self.settings.max_queue,
            **self._router_load()._asdict(),
            "failovers": fleet.dispatcher.failovers,
            "refusals": fleet.refusals,
            "keys": [{"name": name, **usage._asdict()} for name, usage in self._key_usage().items()],
            "keys_file_fault": self.frontend.keyring.fault,
            **asdict(fleet.state),
            "replicas": [self._describe_replica(each) for each in fleet.state.replicas],
            "adapters": [
                {"name": name, "id": each.adapter, "source": each.source, "vocab_size": each.vocab_size}
                for name, each in fleet.model.adapters.items()
            ],
        }

    def _router_load(self) -> RouterLoad:
        limiter = self.frontend.limiter
        return RouterLoad(limiter.open_requests, self.frontend.fleet.waiting_requests, limiter.closed)

    def _key_usage(self) -> dict[str, KeyUsage]:
        requests, sequences = self.frontend.limiter.requests.held, self.frontend.fleet.places.sequences.held
        return {
            name: KeyUsage(
                each.prompt_tokens, each.cached_tokens, each.generated_tokens, requests[name], sequences[name]
            )
            for name, each in self.frontend.keyring.accounts.items()
            if name
        }

    def _describe_replica(self, replica: ReplicaState) -> dict[str, object]:
        fields = asdict(replica)
        del fields["address"]  # it holds the link's secret
        load = self.frontend.fleet.load(replica.id)
        return fields | asdict(load or Load()) | {"linked": load is not None}
