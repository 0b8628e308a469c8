"""Carries out admin commands: it plans here, where the sources' settings are, and has the supervisor do the rest."""

import asyncio
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import msgspec

from shardline.server.plans import Plan, Planner
from shardline_cluster.cluster import Cluster
from shardline_cluster.state import Draining, OperationFailed
from shardline_router.admin import commands
from shardline_router.admin.operations import Changing, Outcome
from shardline_workers.errors import SetupError
from shardline_workers.rpc.methods import WriteShard
from shardline_workers.saves.combine import combine_checksums
from shardline_workers.saves.request import ShardRecord
from shardline_workers.saves.target import abandon_save, begin_save, finish_save

P = ParamSpec("P")
T = TypeVar("T")


class ClusterOperator:
    """It is given one command at a time, but for `rpc memory`."""

    def __init__(self, cluster: Cluster, planner: Planner, plan: Plan) -> None:
        self._cluster = cluster
        self._planner = planner
        self._plan = plan
        self._before: Plan | None = None

    async def perform(self, command: commands.Command, changing: Changing) -> Outcome:
        draining = Draining(command.drain_seconds, command.force)
        match command:
            case commands.Save():
                return await self._save(command)
            case commands.FlushCache():
                return Outcome(await self._cluster.flush_cache())
            case commands.Rpc(method="memory"):
                return Outcome(await self._cluster.memory())
            case commands.Rpc(method="checksum"):
                return _whole_checksums(await self._cluster.checksum())
            case commands.Sleep():
                keep_weights = bool(self._plan.share.gpu) or not await _off_loop(self._source_stands)
                with changing(None):
                    return Outcome(await self._cluster.sleep(draining, keep_weights))
            case commands.Wake():
                with changing(None):
                    return _loaded(await self._cluster.wake(draining))
        plan = await _off_loop(self._make_plan, command)
        with changing(plan.served):
            results = await self._cluster.change(plan.desired, draining)
        self._before, self._plan = self._plan, plan
        return _loaded(results)

    def _make_plan(self, command: commands.Command) -> Plan:
        match command:
            case commands.Load():
                return self._planner.load(self._plan, command)
            case commands.Quantize():
                return self._planner.quantize(self._plan, command.scheme)
            case commands.Reshard():
                return self._planner.reshard(self._plan, command.tp)
            case commands.Rollback() if self._before:
                return self._planner.again(self._plan, self._before)
        raise OperationFailed("Nothing has changed since the server started, so there is nothing to roll back.", True)

    def _source_stands(self) -> bool:
        """If so, a CPU's ranks can drop their weights, and read them again as they wake."""
        with contextlib.suppress(SetupError):
            self._plan.model.weights.source.check_unchanged()
            return True
        return False

    async def _save(self, command: commands.Save) -> Outcome:
        began, model, weights = time.monotonic(), self._plan.model, self._plan.desired.spec.weights
        request = await _off_loop(
            begin_save, command.target, command.format, command.key_file, command.overwrite, [weights.source]
        )
        try:
            rows = await self._cluster.write_shards(WriteShard(request))
            records = msgspec.convert([row["result"] for row in rows], list[ShardRecord])
            saved = await _off_loop(finish_save, request, weights, model.files, records)
        except Exception:
            await _off_loop(abandon_save, request)
            raise
        speed = saved.bytes / (time.monotonic() - began) / 1e9
        results = [
            {"replica": rows[0]["replica"], "rank": record.rank, "files": list(record.files), "bytes": record.bytes}
            for record in records
        ]
        return Outcome(results, {"target": saved.target, "bytes": saved.bytes, "gb_per_second": speed})


def _loaded(results: list[dict[str, Any]]) -> Outcome:
    """The speed is that of all ranks together."""
    if not results:
        return Outcome()
    read, seconds = sum(row["read_bytes"] for row in results), max(row["seconds"] for row in results)
    peak = max(row["peak_memory_bytes"] for row in results)
    return Outcome(results, {"read_bytes": read, "gb_per_second": read / seconds / 1e9, "peak_memory_bytes": peak})


def _whole_checksums(rows: list[dict[str, Any]]) -> Outcome:
    shards: dict[str, list[dict[str, int]]] = {}
    for row in rows:
        shards.setdefault(row["replica"], []).append(row["result"])
    whole = {replica: combine_checksums(parts) for replica, parts in shards.items()}
    results = [
        row | {"result": {"checksum": whole[row["replica"]], "shard": combine_checksums([row["result"]])}}
        for row in rows
    ]
    if len(set(whole.values())) > 1:
        raise OperationFailed(f"The replicas' weights differ: {whole}. Load them again.", results=results)
    return Outcome(results, {"checksum": results[0]["result"]["checksum"]})


async def _off_loop(work: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
    """On a daemon thread, so that a download cannot hold up the server's exit as one in the loop's pool would."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
