"""A workload's result on a server, and how it is shown."""

from collections.abc import Sequence

from msgspec import Struct

from shardline.bench.remote.endpoint import Endpoint
from shardline.bench.remote.traffic import Run
from shardline.bench.report.plot import Panel, Series
from shardline.bench.report.sheet import timestamp
from shardline.bench.report.table import Table, number, spread
from shardline.bench.summary import deviation, mean, percentile
from shardline.bench.workloads import Workload


class ServerResult(Struct, frozen=True, kw_only=True):
    """A row of the CSV file. `_tps` is tokens a second, and `_sd` its deviation over the runs."""

    time: str
    label: str
    url: str
    model: str
    workload: str
    users: int | None
    rate: float | None
    shared_len: int
    input_len: int | None
    output_len: int
    runs: int
    completed: int
    refused: int
    errors: int
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int
    prefill_tps: float | None
    prefill_sd: float | None
    decode_tps: float | None
    decode_sd: float | None
    total_tps: float | None
    total_sd: float | None
    ttft_p50_ms: float | None
    ttft_p99_ms: float | None
    itl_p50_ms: float | None
    itl_p99_ms: float | None


def summarize(label: str, endpoint: Endpoint, workload: Workload, runs: Sequence[Run]) -> ServerResult:
    outcomes = [reply.outcome for run in runs for reply in run.replies]
    completed = [reply for run in runs for reply in run.completed]
    cached = [reply.cached_tokens for reply in completed if reply.cached_tokens is not None]
    ttfts = [seconds * 1e3 for run in runs for seconds in run.first_token_waits]
    itls = [seconds * 1e3 for run in runs for seconds in run.token_gaps]
    return ServerResult(
        time=timestamp(),
        label=label,
        url=endpoint.url,
        model=endpoint.model,
        workload=workload.title,
        users=workload.users,
        rate=workload.rate,
        shared_len=workload.shared_len,
        input_len=workload.input_len,
        output_len=workload.output_len,
        runs=len(runs),
        completed=len(completed),
        refused=outcomes.count("refused"),
        errors=outcomes.count("error"),
        prompt_tokens=sum(reply.prompt_tokens for reply in completed),
        cached_tokens=sum(cached) if cached else None,
        output_tokens=sum(reply.output_tokens for reply in completed),
        prefill_tps=mean(run.prefill for run in runs),
        prefill_sd=deviation(run.prefill for run in runs),
        decode_tps=mean(run.decode for run in runs),
        decode_sd=deviation(run.decode for run in runs),
        total_tps=mean(run.total for run in runs),
        total_sd=deviation(run.total for run in runs),
        ttft_p50_ms=percentile(ttfts, 50),
        ttft_p99_ms=percentile(ttfts, 99),
        itl_p50_ms=percentile(itls, 50),
        itl_p99_ms=percentile(itls, 99),
    )


def table(results: Sequence[ServerResult]) -> Table:
    headers = ["workload", "prefill tok/s\nper user", "decode tok/s\nper user", "total\ntok/s"]
    headers += ["first token ms\np50 / p99", "inter-token ms\np50 / p99", "cached", "ok", "refused", "errors"]
    rows = [
        [
            row.workload,
            spread(row.prefill_tps, row.prefill_sd),
            spread(row.decode_tps, row.decode_sd),
            spread(row.total_tps, row.total_sd),
            f"{number(row.ttft_p50_ms)} / {number(row.ttft_p99_ms)}",
            f"{number(row.itl_p50_ms)} / {number(row.itl_p99_ms)}",
            "-" if row.cached_tokens is None else f"{row.cached_tokens / max(row.prompt_tokens, 1):.0%}",
            *map(str, (row.completed, row.refused, row.errors)),
        ]
        for row in results
    ]
    return Table(f"{results[0].model} at {results[0].url}", headers, rows)


def panels(results: Sequence[ServerResult]) -> list[Panel]:
    def panel(title: str, unit: str, *series: Series) -> Panel:
        names = [row.workload + (f"\n{lost} lost" if (lost := row.refused + row.errors) else "") for row in results]
        return Panel(title, unit, names, series)

    def column(name: str) -> list[float | None]:
        return [getattr(row, name) for row in results]

    return [
        panel("Total", "tokens/s", Series("", column("total_tps"), column("total_sd"))),
        panel("Decode per user", "tokens/s", Series("", column("decode_tps"), column("decode_sd"))),
        panel("First token", "ms", Series("p50", column("ttft_p50_ms")), Series("p99", column("ttft_p99_ms"))),
        panel("Between tokens", "ms", Series("p50", column("itl_p50_ms")), Series("p99", column("itl_p99_ms"))),
    ]
