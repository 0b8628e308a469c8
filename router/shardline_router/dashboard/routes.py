"""Serves the dashboard's page, which holds no data, and under /admin the data that it shows."""

from collections.abc import Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

from aiohttp import web
from msgspec.structs import replace

from shardline_cluster.state import OperationFailed
from shardline_core.admin.record import CANCELLED
from shardline_router.admin.status import StatusRoutes
from shardline_router.deployments import Deployment
from shardline_router.metrics.meters import Meter
from shardline_router.protocols.replies import json_response

if TYPE_CHECKING:  # it imports Ray
    from shardline_cluster.control.actor import ControllerActor

_ENDED_OPERATIONS = 5  # and as many failed ones, so that later calls do not hide a failure
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_UNCACHED = {"Cache-Control": "no-store"}
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class DashboardRoutes:
    """Serves the page's static files and the two routes that it polls."""

    def __init__(self, status: StatusRoutes, controller: "ControllerActor") -> None:
        self._status = status
        self._controller = controller
        static = files(__package__).joinpath("static").iterdir()
        self._files = {file.name: file.read_bytes() for file in static if file.name.rpartition(".")[2] in _TYPES}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/dashboard", self._file),
            web.get("/dashboard/", self._redirect),
            web.get("/dashboard/{file}", self._file),
            web.get("/admin/dashboard", self._data),
            web.get("/admin/dashboard/ranks", self._ranks),
        ]

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("file", "index.html")
        if name not in self._files or request.path.endswith(".html"):  # the page's links hold only at /dashboard
            raise web.HTTPNotFound
        kind = _TYPES[name.rpartition(".")[2]]
        return web.Response(body=self._files[name], content_type=kind, charset="utf-8", headers=_HEADERS)

    async def _redirect(self, _: web.Request) -> web.Response:
        """Redirects by a relative URL, so that a proxy may serve the router under a prefix."""
        return web.Response(status=308, headers={"Location": "../dashboard"})

    async def _data(self, request: web.Request) -> web.Response:
        """Describes one model as /admin/status does, with every model's summary and the recent operations."""
        operations = await self._controller.operations.remote()
        running = [each for each in operations if each.state == "running"]
        ended = [each for each in operations if each.state != "running"][::-1]
        failed = [each for each in ended if each.error and each.error.code != CANCELLED][:_ENDED_OPERATIONS]
        ended = [each for index, each in enumerate(ended) if index < _ENDED_OPERATIONS or each in failed]
        totals, chosen = await self._status.frontend.peers.totals(), self._chosen(request)
        status, meters = self._status.describe(totals, chosen.name), totals.of(chosen.id).meters
        data = {
            "uptime": totals.uptime,
            "boot_id": totals.boot_id,
            "id": chosen.id,
            "deployments": status["models"],
            "models": self._status.frontend.deployments.names,
            "refusals": sum(meters.refusals.values()),
            "totals": {replica: _totals(meter) for replica, meter in meters.replicas.items()},
            "operations": [replace(each, results=[], summary={}) for each in running + ended],
        }
        return json_response(status | data, headers=_UNCACHED)

    async def _ranks(self, request: web.Request) -> web.Response:
        """Reports each rank's memory and CPU time. It has its own route because it waits for a step to end."""
        chosen = self._chosen(request)
        rows: Sequence[dict[str, object]]
        try:
            rows = await self._controller.memory.remote(chosen.id)
        except OperationFailed as failure:
            rows = [row for row in failure.results if "result" in row]
        data = {"uptime": (await self._status.frontend.peers.totals()).uptime, "id": chosen.id, "ranks": rows}
        return json_response(data, headers=_UNCACHED)

    def _chosen(self, request: web.Request) -> Deployment:
        """Returns the model that the page asks for, or the first if that one has gone."""
        deployments, name = self._status.frontend.deployments, request.query.get("model")
        return deployments.find(name if name in deployments.names else None)


def _totals(meter: Meter) -> dict[str, float]:
    return {
        "generated": meter.generated_tokens,
        "prompt": meter.prompt_tokens,
        "cached": meter.cached_tokens,
        "firsts": sum(meter.first_token.counts),
        "first_seconds": meter.first_token.sum,
        "gaps": sum(meter.token_gap.counts),
        "gap_seconds": meter.token_gap.sum,
        "requests": sum(meter.duration.counts),
        "request_seconds": meter.duration.sum,
        "accepted": meter.accepted_drafts,
        "rejected": meter.rejected_drafts,
        "preemptions": meter.preemptions,
        "failovers": meter.failovers,
        "split_prompts": meter.split_prompts,
    }
