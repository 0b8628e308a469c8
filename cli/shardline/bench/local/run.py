"""Runs `shardline bench MODEL`, which loads the model, times each workload and reports the results."""

import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from shardline.bench.drafts import Drafts, draft_tables
from shardline.bench.local.fit import fit
from shardline.bench.local.profile import Profile
from shardline.bench.local.results import Measured, ModelResult, panels, summarize, table
from shardline.bench.local.timing import time_workload
from shardline.bench.report.outputs import Outputs
from shardline.bench.settings import RunSettings
from shardline.bench.workloads import Workload
from shardline_cluster.model.resolve import resolve_model
from shardline_cluster.model.specs import local_node
from shardline_core.errors import SetupError
from shardline_core.settings import ModelSettings
from shardline_kernels.cuda.device import open_device
from shardline_kernels.peaks import Peaks, measure_cpu_peaks, measure_gpu_peaks
from shardline_workers.checkpoints.sources.pinned import Dummy
from shardline_workers.engine.spec import ReplicaSpec
from shardline_workers.rank.local import LocalReplica

log = logging.getLogger("shardline")


def bench_model(settings: ModelSettings, workloads: Sequence[Workload], run: RunSettings, profile: bool) -> None:
    if profile and settings.backend == "reference":
        raise SetupError("--backend reference does not time its ops. Use --profile with another back end.")
    outputs, model = Outputs(run, ModelResult), resolve_model(settings)
    if model.pooling:
        raise SetupError(f"bench times models that generate, and this one's task is {model.pooling.task}.")
    node = local_node(settings.device, settings.tp * settings.pp)
    spec = fit(settings, model, workloads, node)
    if profile and spec.weights.device == "cuda":
        raise SetupError("--profile times the CPU's ops. On a GPU, run the benchmark under nsys, or use --device cpu.")
    log.info("Loading %s", settings.public_model)
    if not isinstance(source := spec.weights.source, Dummy):
        source.fetch(lambda *_: None)  # so that a download is no part of the load time

    began = time.perf_counter()
    with LocalReplica(spec, processes=True) as replica:
        load_seconds = time.perf_counter() - began
        measurements = [measure(replica, workload, run.runs, profile) for workload in workloads]
    # Last, so that its buffers are no part of the peak memory.
    log.info("Measuring the machine's ceilings")
    peaks = replica_peaks(spec, int(node.cores))

    for measured in measurements:
        outputs.add(summarize(run.label, settings.public_model, replica, load_seconds, peaks, measured))
    results, profiles = outputs.results, [Profile.of(measured) for measured in measurements if profile]
    drafts = list(map(_drafts, measurements))
    tables = [table(results, peaks), *draft_tables(drafts), *(each.table() for each in profiles)]
    document = {"results": results, "ceilings": peaks, "profiles": profiles, "drafts": drafts}
    outputs.show(tables, panels(results), document)


def replica_peaks(spec: ReplicaSpec, cores: int) -> Peaks:
    """Measures the peak bandwidth and arithmetic of all ranks together. Their GPUs are taken to be like rank 0's."""
    if spec.weights.device == "cpu":
        return measure_cpu_peaks(spec.backend, min(spec.threads * spec.weights.ranks, cores))
    one, gpus = measure_gpu_peaks(open_device(), spec.weights.dtype), spec.weights.ranks
    return Peaks(one.bytes_per_second * gpus, {name: rate * gpus for name, rate in one.ops_per_second.items()})


def measure(replica: LocalReplica, workload: Workload, runs: int, profile: bool) -> Measured:
    log.info("Measuring %s", workload.title)
    time_workload(replica, workload.shortened())
    timings = [time_workload(replica, workload, profile) for _ in range(runs)]
    return Measured(workload, timings, _peak_bytes(replica))


def _drafts(measured: Measured) -> Drafts:
    decodes = [timing.decode for timing in measured.timings]
    return Drafts.of(measured.workload, sum(each.tokens for each in decodes), decodes)


def _peak_bytes(replica: LocalReplica) -> int:
    """Sums each rank's largest resident size so far."""
    pids = [os.getpid(), *(follower.process.pid for follower in replica.followers)]
    status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(kilobytes) << 10 for kilobytes in re.findall(r"VmHWM:\s*(\d+)", status))
