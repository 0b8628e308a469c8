"""`shardline bench MODEL`."""

import logging
from collections.abc import Sequence

from shardline.bench.local.fit import fit, this_node
from shardline.bench.local.profile import Profile
from shardline.bench.local.replica import LocalReplica
from shardline.bench.local.results import Measured, ModelResult, panels, summarize, table
from shardline.bench.local.timing import time_workload
from shardline.bench.report.outputs import Outputs
from shardline.bench.settings import RunSettings
from shardline.bench.workloads import Workload
from shardline.model.resolve import resolve_model
from shardline.settings import ModelSettings
from shardline_kernels.ceilings import Ceilings
from shardline_kernels.cuda.ceilings import measure_gpu_ceilings
from shardline_kernels.cuda.device import open_device
from shardline_workers.errors import SetupError
from shardline_workers.spec import ReplicaSpec
from shardline_workers.weights.source import Dummy

log = logging.getLogger("shardline")


def bench_model(settings: ModelSettings, workloads: Sequence[Workload], run: RunSettings, profile: bool) -> None:
    if profile and settings.backend == "reference":
        raise SetupError("--backend reference does not time its ops. Use --profile with another back end.")
    outputs, model = Outputs(run, ModelResult), resolve_model(settings)
    node = this_node(settings.device, settings.tp)
    spec = fit(settings, model, workloads, node)
    if profile and spec.weights.device == "cuda":
        raise SetupError("--profile times the CPU's ops. On a GPU, run the benchmark under nsys, or use --device cpu.")
    log.info("Loading %s", settings.public_model)
    if not isinstance(source := spec.weights.source, Dummy):
        source.fetch(lambda *_: None)  # so that a download is no part of the load time

    with LocalReplica(spec) as replica:
        measurements = [measure(replica, workload, run.runs, profile) for workload in workloads]
    # Last, so that its buffers are no part of the peak memory.
    log.info("Measuring the machine's ceilings")
    ceilings = replica_ceilings(spec, int(node.cores))

    for measured in measurements:
        outputs.add(summarize(run.label, settings.public_model, replica, ceilings, measured))
    results, profiles = outputs.results, [Profile.of(measured) for measured in measurements if profile]
    tables = [table(results, ceilings), *(each.table() for each in profiles)]
    outputs.show(tables, panels(results), {"results": results, "ceilings": ceilings, "profiles": profiles})


def replica_ceilings(spec: ReplicaSpec, cores: int) -> Ceilings:
    """Of all the ranks together. Their GPUs are taken to be like rank 0's."""
    if spec.weights.device == "cpu":
        from shardline_kernels.cpu.ceilings import measure_ceilings  # a GPU needs no C++ extension

        return measure_ceilings(spec.backend, min(spec.threads * spec.weights.tp, cores))
    one, tp = measure_gpu_ceilings(open_device(), spec.weights.dtype), spec.weights.tp
    return Ceilings(one.bytes_per_second * tp, {name: rate * tp for name, rate in one.ops_per_second.items()})


def measure(replica: LocalReplica, workload: Workload, runs: int, profile: bool) -> Measured:
    log.info("Measuring %s", workload.title)
    time_workload(replica, workload.shortened())
    timings = [time_workload(replica, workload, profile) for _ in range(runs)]
    return Measured(workload, timings, replica.peak_bytes)
