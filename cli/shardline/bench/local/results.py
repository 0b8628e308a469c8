"""Summarizes a workload's timings on a model, and lays them out as a table and plots."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from shardline.bench.local.roofline import Roofline
from shardline.bench.local.timing import Phase, Timing
from shardline.bench.report.plot import Panel, Series
from shardline.bench.report.sheet import timestamp
from shardline.bench.report.table import Table, number, spread
from shardline.bench.summary import deviation, mean
from shardline.bench.workloads import Workload
from shardline_kernels.ops import Batch
from shardline_kernels.peaks import Peaks
from shardline_workers.rank.local import LocalReplica


class Measured(Struct, frozen=True):
    workload: Workload
    timings: list[Timing]
    peak_bytes: int


class ModelResult(Struct, frozen=True, kw_only=True):
    """Holds one CSV row, in which `_tps` is tokens a second and `_sd` is the standard deviation over the runs."""

    time: str
    label: str
    model: str
    dtype: str
    quantize: str
    backend: str
    tp: int
    threads: int
    workload: str
    users: int | None
    shared_len: int
    input_len: int | None
    output_len: int
    runs: int
    prefill_tps: float | None
    prefill_sd: float | None
    decode_tps: float | None
    decode_sd: float | None
    total_tps: float | None
    total_sd: float | None
    latency_s: float | None
    latency_sd: float | None
    prefill_bandwidth_share: float | None
    prefill_arithmetic_share: float | None
    decode_bandwidth_share: float | None
    decode_arithmetic_share: float | None
    bandwidth_gb_s: float
    load_s: float
    weight_bytes: int
    peak_memory_bytes: int
    kv_dtype: str = "auto"
    pp: int = 1


def summarize(
    label: str, model: str, replica: LocalReplica, load_seconds: float, peaks: Peaks, measured: Measured
) -> ModelResult:
    workload, timings, weights = measured.workload, measured.timings, replica.spec.weights
    roofline = Roofline(weights, replica.weight_bytes, peaks)
    prefills, decodes = [timing.prefill for timing in timings], [timing.decode for timing in timings]
    totals = [(workload.users or 1) * workload.output_len / timing.seconds for timing in timings]

    def share(least_seconds: Callable[[Sequence[Batch]], float], phases: Sequence[Phase]) -> float | None:
        return mean(least_seconds(phase.batches) / phase.seconds for phase in phases if phase.batches)

    return ModelResult(
        time=timestamp(),
        label=label,
        model=model,
        dtype=weights.dtype,
        quantize=weights.scheme.name,
        backend=replica.runners[0].backend_name,
        tp=weights.tp,
        threads=replica.spec.threads,
        workload=workload.title,
        users=workload.users,
        shared_len=workload.shared_len,
        input_len=workload.input_len,
        output_len=workload.output_len,
        runs=len(timings),
        prefill_tps=mean(phase.speed for phase in prefills),
        prefill_sd=deviation(phase.speed for phase in prefills),
        decode_tps=mean(phase.speed for phase in decodes),
        decode_sd=deviation(phase.speed for phase in decodes),
        total_tps=mean(totals),
        total_sd=deviation(totals),
        latency_s=mean(timing.seconds for timing in timings),
        latency_sd=deviation(timing.seconds for timing in timings),
        prefill_bandwidth_share=share(roofline.memory_seconds, prefills),
        prefill_arithmetic_share=share(roofline.arithmetic_seconds, prefills),
        decode_bandwidth_share=share(roofline.memory_seconds, decodes),
        decode_arithmetic_share=share(roofline.arithmetic_seconds, decodes),
        bandwidth_gb_s=peaks.bytes_per_second / 1e9,
        load_s=load_seconds,
        weight_bytes=replica.weight_bytes,
        peak_memory_bytes=measured.peak_bytes,
        kv_dtype=weights.kv_dtype,
        pp=weights.pp,
    )


def table(results: Sequence[ModelResult], peaks: Peaks) -> Table:
    last = results[-1]
    rates = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in peaks.ops_per_second.items())
    kv = f"{last.kv_dtype} KV, " * (last.kv_dtype != "auto")
    title = (
        f"{last.model}: {last.dtype}, quantize {last.quantize}, {kv}{last.backend}, "
        f"TP {last.tp}, {f'PP {last.pp}, ' * (last.pp > 1)}{last.threads} thread(s) a rank\n"
        f"Loaded {last.weight_bytes / 1e6:,.0f} MB of weights in {last.load_s:.1f} s; "
        f"peak memory {last.peak_memory_bytes / 1e6:,.0f} MB\n"
        f"Ceilings: {last.bandwidth_gb_s:.1f} GB/s; Gop/s in {rates}"
    )
    shares = ["of\nbandwidth", "of\narithmetic"]
    headers = ["workload", "prefill\ntok/s", *shares, "decode\ntok/s", *shares, "total\ntok/s", "latency\ns"]
    rows = [
        [
            row.workload,
            spread(row.prefill_tps, row.prefill_sd),
            *map(_percent, (row.prefill_bandwidth_share, row.prefill_arithmetic_share)),
            spread(row.decode_tps, row.decode_sd),
            *map(_percent, (row.decode_bandwidth_share, row.decode_arithmetic_share)),
            spread(row.total_tps, row.total_sd),
            number(row.latency_s),
        ]
        for row in results
    ]
    return Table(title, headers, rows)


def panels(results: Sequence[ModelResult]) -> list[Panel]:
    def panel(phase: str) -> Panel:
        means, deviations = ([getattr(row, f"{phase}_{kind}") for row in results] for kind in ("tps", "sd"))
        return Panel(phase.title(), "tokens/s", [row.workload for row in results], [Series("", means, deviations)])

    return [panel(phase) for phase in ("prefill", "decode", "total")]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"
