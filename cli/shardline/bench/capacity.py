"""`shardline bench --url --find-capacity`: finds the most users that a server holds within latency limits."""

import asyncio
import logging
import math
import resource
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import uvloop
from msgspec import Struct, structs

from shardline.bench.prompts import Line, Prompt, endless_prompts, read_prompts
from shardline.bench.remote.endpoint import Endpoint, Reply
from shardline.bench.remote.run import log_problems, warm_up
from shardline.bench.remote.traffic import Run
from shardline.bench.report.outputs import Outputs
from shardline.bench.report.plot import Curve, Point
from shardline.bench.report.sheet import timestamp
from shardline.bench.report.table import Table, number
from shardline.bench.settings import CapacitySettings, RemoteSettings, RunSettings
from shardline.bench.summary import mean, percentile
from shardline.bench.workloads import Workload
from shardline_core.errors import SetupError

log = logging.getLogger("shardline")

RESOLUTION = 1.05  # two loads that are closer than this differ by less than the noise of a run
KINDS = ("users, within the limits", "users, past them")


@dataclass
class Search:
    """Doubles the users until a limit is missed, and then halves the gap."""

    most: int
    held: int = 0
    missed: int | None = None

    @property
    def next(self) -> int | None:
        if self.missed is None:
            return min(2 * self.held or 1, self.most) if self.held < self.most else None
        return (self.held + self.missed) // 2 if self.missed > max(self.held + 1, self.held * RESOLUTION) else None

    def record(self, users: int, held: bool) -> None:
        if held:
            self.held = users
        else:
            self.missed = users


class SteadyState(Struct, frozen=True):
    """Holds the replies from a fixed number of users. Only those sent at full load are `measured`."""

    began: float
    measured: list[Reply]
    replies: list[Reply]  # with those that only made up the load

    @property
    def lost(self) -> list[Reply]:
        return [reply for reply in self.replies if reply.outcome != "completed"]

    @property
    def token_times(self) -> list[float]:
        """Each request's time per output token (TPOT). A reply in a single chunk is timed from its sending."""
        return [
            (reply.arrivals[-1] - reply.arrivals[0]) / (reply.output_tokens - 1)
            if len(reply.arrivals) > 1
            else (reply.arrivals[0] - reply.sent) / reply.output_tokens
            for reply in Run(self.measured).completed
            if reply.output_tokens > 1
        ]

    @property
    def total(self) -> float | None:
        """Output tokens a second until the last measured reply ends. A reply's chunks count as equal."""
        if self.lost:
            return None
        ended = max(reply.ended for reply in self.measured)
        tokens = sum(
            reply.output_tokens * sum(self.began < moment <= ended for moment in reply.arrivals) / len(reply.arrivals)
            for reply in self.replies
        )
        return tokens / (ended - self.began)


async def hold(endpoint: Endpoint, users: int, requests: int, prompts: Iterator[tuple[Prompt, str]]) -> SteadyState:
    """Keeps `users` busy with `prompts`, each with its cache salt, and stops if a request fails or is refused.

    Users who began together would stay in step, so their first answers are cut to different lengths. The `requests`
    that are sent after the last of those are measured, and the load is kept up until they have all ended.
    """
    replies: list[Reply] = []
    measured: list[Reply] = []
    opening, unfinished, lost, began = users, requests, False, math.inf

    async def ask(reply: Reply, share: float = 1) -> None:
        nonlocal lost
        prompt, salt = next(prompts)
        replies.append(reply)
        await endpoint.complete(structs.replace(prompt, max_tokens=math.ceil(prompt.max_tokens * share)), salt, reply)
        lost |= reply.outcome != "completed"

    async def user(number: int) -> None:
        nonlocal opening, unfinished, began
        await ask(Reply(), number / users)
        opening, began = opening - 1, time.perf_counter()
        while unfinished and not lost:
            reply, counts = Reply(), not opening and len(measured) < requests
            if counts:
                measured.append(reply)
            await ask(reply)
            unfinished -= counts

    await asyncio.gather(*map(user, range(1, users + 1)))
    return SteadyState(began, measured, replies)


class LoadResult(Struct, frozen=True, kw_only=True):
    """A row of the CSV file. `_tps` is tokens a second, and the latencies are at `percentile`."""

    time: str
    label: str
    url: str
    model: str
    lengths: str
    users: int
    requests: int
    refused: int
    errors: int
    percentile: float
    ttft_ms: float | None
    tpot_ms: float | None
    max_ttft_ms: float | None
    max_tpot_ms: float | None
    decode_tps: float | None
    total_tps: float | None
    held: bool
    missed: str  # what was past its limit


class Capacity(Struct, frozen=True):
    lengths: str
    users: int
    limited_by: str  # what the next load missed, or --max-users
    decode_tps: float | None
    total_tps: float | None

    @classmethod
    def of(cls, rows: Sequence[LoadResult]) -> "Capacity":
        """Summarizes one search from its rows, which are sorted by users."""
        held, limit = [row for row in rows if row.held], next((row.missed for row in rows if row.missed), "--max-users")
        if not held:
            return cls(rows[0].lengths, 0, limit, None, None)
        return cls(rows[0].lengths, held[-1].users, limit, held[-1].decode_tps, held[-1].total_tps)

    def describe(self) -> str:
        if not self.users:
            return f"Capacity at {self.lengths}: 0 users, as even one is past the limits ({self.limited_by})"
        return (
            f"Capacity at {self.lengths}: {self.users} user(s), with {number(self.decode_tps)} tok/s each and "
            f"{number(self.total_tps)} in all; limited by {self.limited_by}"
        )


def summarize(
    label: str, server: Endpoint, lengths: str, users: int, run: SteadyState, limits: CapacitySettings
) -> LoadResult:
    ttft, tpot = (
        percentile([1e3 * seconds for seconds in times], limits.percentile)
        for times in (Run(run.measured).first_token_waits, run.token_times)
    )
    outcomes, token_time = [reply.outcome for reply in run.lost], mean(run.token_times)
    past = {
        "the first token": ttft and limits.max_ttft_ms and ttft > limits.max_ttft_ms,
        "the time per token": tpot and limits.max_tpot_ms and tpot > limits.max_tpot_ms,
        "refusals": "refused" in outcomes,
        "errors": "error" in outcomes,
    }
    missed = " and ".join(name for name, is_past in past.items() if is_past)
    return LoadResult(
        time=timestamp(),
        label=label,
        url=server.url,
        model=server.model,
        lengths=lengths,
        users=users,
        requests=len(run.measured),
        refused=outcomes.count("refused"),
        errors=outcomes.count("error"),
        percentile=limits.percentile,
        ttft_ms=ttft,
        tpot_ms=tpot,
        max_ttft_ms=limits.max_ttft_ms,
        max_tpot_ms=limits.max_tpot_ms,
        decode_tps=1 / token_time if token_time else None,
        total_tps=run.total,
        held=not missed,
        missed=missed,
    )


def table(rows: Sequence[LoadResult]) -> Table:
    first = rows[0]
    named = (("to the first token", first.max_ttft_ms), ("per token", first.max_tpot_ms))
    limits = " and ".join(f"{limit:g} ms {name}" for name, limit in named if limit)
    headers = ["lengths", "users", "requests", f"first token\nms p{first.percentile:g}"]
    headers += [f"per token\nms p{first.percentile:g}", "decode tok/s\nper user", "total\ntok/s", "missed"]
    cells = [
        [
            *map(str, (row.lengths, row.users, row.requests)),
            *map(number, (row.ttft_ms, row.tpot_ms, row.decode_tps, row.total_tps)),
            row.missed or "-",
        ]
        for row in rows
    ]
    return Table(f"{first.model} at {first.url}\nLimits: {limits}", headers, cells)


def curve(rows: Sequence[LoadResult]) -> Curve:
    points = [
        Point(row.total_tps, row.decode_tps, str(row.users), KINDS[not row.held])
        for row in rows
        if row.total_tps and row.decode_tps
    ]
    title = f"{rows[0].lengths} tokens: {Capacity.of(rows).users} user(s)"
    return Curve(title, "total tokens/s", "tokens/s per user", KINDS, points)


def find_capacity(
    settings: RemoteSettings, model: str | None, shapes: Sequence[Workload], run: RunSettings, limits: CapacitySettings
) -> int:
    """Searches once for each shape's lengths. Returns the exit status, which is 1 if any request failed."""
    if not (limits.max_ttft_ms or limits.max_tpot_ms):
        raise SetupError("--find-capacity needs a limit or two, such as --max-ttft-ms 2000 --max-tpot-ms 100.")
    if any(shape.output_len < 2 for shape in shapes):
        raise SetupError("--find-capacity times the tokens after the first, so --output-len must be at least 2.")
    endpoint = Endpoint(settings.url, model, settings.api_key, settings.timeout)
    lines = read_prompts(Path(settings.prompts)) if settings.prompts else []
    outputs = Outputs(run, LoadResult)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each user holds a socket

    async def search(shape: Workload) -> list[LoadResult]:
        state, rows = Search(limits.max_users), []
        while users := state.next:
            steady = await hold(endpoint, users, users * run.runs, _prompts(settings, shape, lines))
            if users == 1 and (lost := steady.lost):
                raise SetupError(f"{endpoint.url} did not serve one user at {shape.lengths}: {lost[0].reason}")
            log_problems([Run(steady.replies)])
            rows.append(row := summarize(run.label, endpoint, shape.lengths, users, steady, limits))
            log.info("%d user(s) at %s: %s", users, shape.lengths, f"missed ({row.missed})" if row.missed else "held")
            outputs.add(row)
            state.record(users, row.held)
        return sorted(rows, key=lambda row: row.users)

    searches: list[list[LoadResult]] = []

    async def measure() -> None:
        async with endpoint:
            await warm_up(endpoint, settings, shapes[0])
            for shape in shapes:
                searches.append(await search(shape))

    try:
        uvloop.run(measure())
    finally:
        if searches:
            _show(searches, len(searches) == len(shapes), outputs, run.json)
    return 1 if any(row.errors for rows in searches for row in rows) else 0


def _show(searches: Sequence[list[LoadResult]], whole: bool, outputs: Outputs[LoadResult], as_json: bool) -> None:
    results, found = [row for rows in searches for row in rows], list(map(Capacity.of, searches))
    document = {
        "capacity": min(each.users for each in found) if whole else None,
        "capacities": found,
        "results": results,
    }
    outputs.show([table(results)], list(map(curve, searches)), document)
    if not as_json:
        print(*(each.describe() for each in found), sep="\n")


def _prompts(settings: RemoteSettings, shape: Workload, lines: Sequence[Line]) -> Iterator[tuple[Prompt, str]]:
    """Yields prompts with cache salts. Each pass over a file gets a new salt, to miss the prefix cache."""
    while lines:
        salt = secrets.token_hex(8)
        yield from ((Prompt(line.prompt, line.max_tokens or shape.output_len), salt) for line in lines)
    yield from zip(endless_prompts(shape, settings.vocab_size, settings.prompt_format == "text"), repeat(""))
