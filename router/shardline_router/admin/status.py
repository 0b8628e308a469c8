"""Serves the routes that report the server's state to probes and operators."""

import asyncio

import msgspec
from aiohttp import web
from msgspec.structs import asdict, astuple
from prometheus_client import generate_latest

from shardline_cluster.state import ReplicaState
from shardline_core.messages import Load
from shardline_router.deployments import Deployment
from shardline_router.fleet.fleet import Fleet
from shardline_router.frontend import Frontend
from shardline_router.metrics.exposition import CONTENT_TYPE, Exposition, KeyUsage, ModelLoad, RouterLoad
from shardline_router.protocols.replies import json_response


class StatusRoutes(msgspec.Struct, frozen=True):
    """Serves /live, /health, /metrics, /admin/status and GET /admin/models."""

    frontend: Frontend

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/live", self._live),
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get("/admin/status", self._status),
            web.get("/admin/models", self._models),
        ]

    async def _live(self, _: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _health(self, request: web.Request) -> web.Response:
        self.frontend.check_ready(request.query.get("model", ""))
        return json_response({"status": "ok"})

    async def _metrics(self, _: web.Request) -> web.Response:
        frontend, deployments = self.frontend, self.frontend.deployments
        models = {each.name: _model_load(each) for each in deployments.all}
        keys = {(model, key): usage for key in self._key_names() for model, usage in self._key_usage(key).items()}
        router = RouterLoad(frontend.limiter.open_requests, frontend.limiter.closed, frontend.keyring.fault is not None)
        exposition = Exposition(models, frontend.meters, router, keys, deployments.several)
        text = await asyncio.to_thread(generate_latest, exposition)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    async def _status(self, request: web.Request) -> web.Response:
        return json_response(self.describe(request.query.get("model", "")))

    async def _models(self, _: web.Request) -> web.Response:
        return json_response({"models": list(map(_describe_model, self.frontend.deployments.all))})

    def describe(self, name: str = "") -> dict[str, object]:
        """Returns the body of /admin/status. Its top level describes the named model, or else the first."""
        frontend = self.frontend
        models = {each: _describe_model(each) for each in frontend.deployments.all}
        totals = {key: map(sum, zip(*self._key_usage(key).values(), strict=True)) for key in self._key_names()}
        return models[frontend.deployments.find(name)] | {
            "open_requests": frontend.limiter.open_requests,
            "stopping": frontend.limiter.closed,
            "keys": [{"name": key, **KeyUsage(*total)._asdict()} for key, total in totals.items()],
            "keys_file_fault": frontend.keyring.fault,
            "models": list(models.values()),
        }

    def _key_names(self) -> list[str]:
        return list(filter(None, self.frontend.keyring.accounts))

    def _key_usage(self, key: str) -> dict[str, KeyUsage]:
        """Returns a key's use of each model that it has used. Requests that have yet to name one are under ""."""
        usage = {model: KeyUsage(*astuple(each)) for model, each in self.frontend.keyring.accounts[key].tokens.items()}
        unnamed = self.frontend.limiter.requests.held[key]
        for each in self.frontend.deployments.all:
            if requests := each.requests.held[key]:
                held = {"open_requests": requests, "sequences": each.fleet.places.sequences.held[key]}
                usage[each.name] = usage.get(each.name, KeyUsage())._replace(**held)
                unnamed -= requests
        return usage | {"": KeyUsage(open_requests=unnamed)}


def _model_load(deployment: Deployment) -> ModelLoad:
    fleet, replicas = deployment.fleet, deployment.fleet.state.replicas
    loads, up = [fleet.load(each.id) or Load() for each in replicas], list(map(fleet.is_up, replicas))
    tiers = [fleet.tiers(each.id) for each in replicas]
    return ModelLoad(fleet.state, loads, up, tiers, deployment.requests.total, fleet.waiting_requests)


def _describe_model(deployment: Deployment) -> dict[str, object]:
    fleet, settings = deployment.fleet, deployment.settings
    return {
        "name": deployment.name,
        "model": deployment.name,
        "aliases": settings.model_names[1:],
        "task": fleet.model.task,
        "status": deployment.status,
        "paused": fleet.published.paused,
        "error": deployment.error,
        "routing": settings.routing,
        "max_queue": settings.max_queue,
        "open_requests": deployment.requests.total,
        "waiting_requests": fleet.waiting_requests,
        "failovers": fleet.dispatcher.failovers,
        "handovers": fleet.dispatcher.handovers.requests,
        "refusals": fleet.refusals,
        **asdict(fleet.state),
        "replicas": [_describe_replica(fleet, each) for each in fleet.state.replicas],
        "adapters": [
            {"name": name, "id": each.adapter, "source": each.source, "vocab_size": each.vocab_size}
            for name, each in fleet.model.adapters.items()
        ],
    }


def _describe_replica(fleet: Fleet, replica: ReplicaState) -> dict[str, object]:
    fields = asdict(replica)
    del fields["address"]  # it holds the link's secret
    load = fleet.load(replica.id)
    tiers = {tier: asdict(stats) for tier, stats in fleet.tiers(replica.id).items()}
    return fields | asdict(load or Load()) | {"linked": load is not None, "kv_tiers": tiers}
