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
from shardline_router.peers.totals import ModelTotals, Totals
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
        frontend, deployments, totals = self.frontend, self.frontend.deployments, await self.frontend.peers.totals()
        models = {each.name: _model_load(each, totals.of(each.id)) for each in deployments.all}
        counts = {each.name: totals.of(each.id).meters for each in deployments.all} | {"": totals.unnamed}
        usage = {key: self._key_usage(key, totals) for key in self._key_names()}
        keys = {(model, key): used for key, each in usage.items() for model, used in each.items()}
        limiter, fault = frontend.limiter, frontend.keyring.fault is not None
        router = RouterLoad(limiter.open_requests, limiter.closed, fault, totals.routers)
        text = await asyncio.to_thread(generate_latest, Exposition(models, counts, router, keys, deployments.several))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE})

    async def _status(self, request: web.Request) -> web.Response:
        return json_response(self.describe(await self.frontend.peers.totals(), request.query.get("model", "")))

    async def _models(self, _: web.Request) -> web.Response:
        totals = await self.frontend.peers.totals()
        return json_response({"models": [_describe_model(each, totals) for each in self.frontend.deployments.all]})

    def describe(self, totals: Totals, name: str = "") -> dict[str, object]:
        """Returns the body of /admin/status. Its top level describes the named model, or else the first."""
        frontend = self.frontend
        models = {each: _describe_model(each, totals) for each in frontend.deployments.all}
        keys = {key: map(sum, zip(*self._key_usage(key, totals).values(), strict=True)) for key in self._key_names()}
        return models[frontend.deployments.find(name)] | {
            "open_requests": frontend.limiter.open_requests,
            "stopping": frontend.limiter.closed,
            "keys": [{"name": key, **KeyUsage(*total)._asdict()} for key, total in keys.items()],
            "keys_file_fault": frontend.keyring.fault,
            "routers": totals.routers,
            "models": list(models.values()),
        }

    def _key_names(self) -> list[str]:
        return list(filter(None, self.frontend.keyring.accounts))

    def _key_usage(self, key: str, totals: Totals) -> dict[str, KeyUsage]:
        """Returns a key's use of each model that it has used. Requests that have yet to name one are under ""."""
        usage = {model: KeyUsage(*astuple(each)) for model, each in totals.tokens.get(key, {}).items()}
        unnamed = self.frontend.limiter.requests.held[key]
        for each in self.frontend.deployments.all:
            if requests := each.requests.held[key]:
                held = {"open_requests": requests, "sequences": each.fleet.places.sequences.held[key]}
                usage[each.name] = usage.get(each.name, KeyUsage())._replace(**held)
                unnamed -= requests
        return usage | {"": KeyUsage(open_requests=unnamed)}


def _model_load(deployment: Deployment, totals: ModelTotals) -> ModelLoad:
    fleet, replicas = deployment.fleet, deployment.fleet.state.replicas
    loads, up = [fleet.load(each.id) or Load() for each in replicas], list(map(fleet.is_up, replicas))
    tiers = [fleet.tiers(each.id) for each in replicas]
    return ModelLoad(fleet.state, loads, up, tiers, deployment.requests.total, fleet.waiting.total + totals.parked)


def _describe_model(deployment: Deployment, totals: Totals) -> dict[str, object]:
    fleet, settings, counts = deployment.fleet, deployment.settings, totals.of(deployment.id)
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
        "waiting_requests": fleet.waiting.total + counts.parked,
        "failovers": counts.failovers,
        "handovers": counts.handovers,
        "refusals": counts.refusals,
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
