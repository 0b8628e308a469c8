"""Names each metric, and gives them all to Prometheus. docs/monitoring.md lists them.

No label holds a client's text: `route` is a route's pattern, or "other", and `key` and `model` are names that the
operator gave. A removed replica's gauges go, and its totals stay for the next replica of that name. Only a server with
several models has the label `model`, which is empty for requests that have named none.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from shardline_cluster.state import ClusterState, ReplicaState
from shardline_core.messages import Load, Tier, TierStats
from shardline_router.metrics.meters import TIER_COUNTS, Histogram, Meter, Meters, RouterState

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# By the field of `Meter` that holds each.
_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "From a request's arrival to its first token."),
    "token_gap": ("time_per_token_seconds", "Between two tokens of a sequence."),
    "queue_wait": ("queue_wait_seconds", "From a sequence's admission to the start of its first step."),
    "duration": ("request_duration_seconds", "From arrival to the end of the reply, for requests that succeed."),
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of the requests that have started, cached or not.",
    "cached_tokens": "Prompt tokens that were found in the prefix cache.",
    "generated_tokens": "Tokens generated.",
    "accepted_drafts": "Draft tokens that were right, each of which saved its sequence a step.",
    "rejected_drafts": "Draft tokens that a step checked in vain.",
    "preemptions": "Sequences that gave up their KV blocks, to be recomputed.",
    "failovers": "Requests that lost this replica, and were moved or kept waiting for it.",
    "failures": "Requests that were sent to this replica last, and ended with a 5xx error.",
    "handovers": "Requests that this replica handed to another with their KV, as it does when it is removed.",
    "split_prompts": "Prompts that this prefill replica read for another replica to decode.",
}
# By the field of `TierStats` that holds each.
_TIER_COUNTERS = {
    "read_tokens": "Tokens whose KV was fetched from this tier, and so was not computed.",
    "read_bytes": "Bytes of KV fetched from this tier.",
    "written_bytes": "Bytes of KV written to this tier. For a peer, those that other replicas fetched from this one.",
}
_TIER_GAUGES = {
    "used_bytes": "The KV that this tier holds. Every replica reports the whole of the shared store.",
    "capacity_bytes": "The most that this tier may hold.",
    "tokens_per_second": "The measured speed of a fetch from this tier, or 0 before the first.",
}
# By the field of `KeyUsage` that holds each.
_KEY_COUNTERS = {
    "prompt_tokens": "Prompt tokens of an API key's requests, cached or not.",
    "cached_tokens": "Those of them that were found in the prefix cache.",
    "generated_tokens": "Tokens generated for an API key.",
}
_KEY_GAUGES = {
    "open_requests": "An API key's requests inside the router.",
    "sequences": "An API key's sequences, running and queued.",
}
# By the field of `RouterState` that holds each.
_ROUTER_METRICS: dict[str, tuple[type[CounterMetricFamily | GaugeMetricFamily], str, str]] = {
    "up": (GaugeMetricFamily, "shardline_router_up", "1 while this router serves."),
    "restarts": (CounterMetricFamily, "shardline_router_restarts", "How often one of several routers was replaced."),
    "cpu_seconds": (CounterMetricFamily, "process_cpu_seconds", "This router's user and system CPU time."),
    "memory_bytes": (GaugeMetricFamily, "process_resident_memory_bytes", "This router's resident memory."),
}


class KeyUsage(NamedTuple):
    """Says what one API key has used of a model, and what it holds now."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    open_requests: int = 0
    sequences: int = 0


class ModelLoad(NamedTuple):
    """Describes one model at one moment."""

    state: ClusterState
    loads: list[Load]  # one for each replica, as are the next two
    up: list[bool]
    tiers: list[dict[Tier, TierStats]]
    open_requests: int
    waiting_requests: int


class RouterLoad(NamedTuple):
    """Says what the router itself holds, apart from its models."""

    open_requests: int
    stopping: bool
    keys_file_fault: bool
    routers: list[RouterState]


class _Replica(NamedTuple):
    state: ReplicaState
    load: Load
    up: bool


_MODEL_GAUGES: dict[str, tuple[str, Callable[[ModelLoad], float]]] = {
    "asleep": ("1 while an operator has put the model to sleep.", lambda each: each.state.asleep),
    "replicas": ("Its replicas, in any state. 0 while it waits for a request.", lambda each: len(each.state.replicas)),
    "source_faults": (
        "Sources that could no longer restart a replica or be rolled back to; /admin/status has the reasons.",
        lambda each: len(each.state.source_faults),
    ),
    "waiting_requests": ("Requests that no replica has yet.", lambda each: each.waiting_requests),
}
_REPLICA_GAUGES: dict[str, tuple[str, Callable[[_Replica], float]]] = {
    "replica_up": ("1 while it is ready or draining, and linked.", lambda each: each.up),
    "replica_prefills": ("1 for a replica of --prefill-replicas.", lambda each: each.state.role == "prefill"),
    "running_sequences": ("Sequences in its batch.", lambda each: each.load.running),
    "waiting_sequences": ("Sequences in its queue.", lambda each: each.load.waiting),
    "kv_cache_usage_ratio": ("The share that sequences hold.", lambda each: each.load.kv_use),
    "kv_cache_tokens": ("The size of its KV cache.", lambda each: each.state.kv_cache_tokens),
    "kv_cache_window_tokens": (
        "The size of its sliding layers' own KV cache.",
        lambda each: each.state.window_cache_tokens,
    ),
    "weight_bytes": (
        "The weights that its ranks hold.",
        lambda each: sum(rank.weight_bytes for rank in each.state.ranks),
    ),
}

# A sample's model, the values of its other labels, and its value.
Row = tuple[str, tuple[object, ...], float]


class Exposition:
    """Copies the metrics on the event loop, so that a thread can render them without holding up any stream."""

    def __init__(
        self,
        models: dict[str, ModelLoad],
        counts: dict[str, Meters],
        router: RouterLoad,
        keys: dict[tuple[str, str], KeyUsage],
        several: bool,
    ) -> None:
        """`counts` is by model, and `keys` by model and key. Only `several` models have the label `model`."""
        self._models, self._router, self._keys = models, router, keys
        self._model_label = ["model"] if several else []
        self._requests = [(model, *row) for model, each in counts.items() for row in each.requests.items()]
        self._key_requests = [(model, *row) for model, each in counts.items() for row in each.key_requests.items()]
        self._refusals = [(model, (why,), n) for model, each in counts.items() for why, n in each.refusals.items()]
        self._meters = {
            (model, replica): counts[model].replicas.get(replica) or Meter()
            for model, load in models.items()
            for replica in [*(each.id for each in load.state.replicas), *counts[model].replicas]
        }
        self._tier_counts = [
            (model, (replica, tier), name, count)
            for (model, replica), meter in self._meters.items()
            for (tier, name), count in meter.tiers.items()
        ]

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_models()
        yield GaugeMetricFamily(
            "shardline_stopping", "1 while it refuses requests to shut down.", self._router.stopping
        )
        yield self._counter("requests", "Requests that have ended.", self._requests, "route", "status")
        yield self._counter("refusals", "Requests that no replica could take.", self._refusals, "reason")
        yield from self._collect_keys()
        yield from self._collect_replicas()
        yield from self._collect_tiers()
        yield from self._collect_routers()

    def _collect_routers(self) -> Iterator[Metric]:
        """A lone router has Prometheus's usual metrics of a process. Several have the chief two, by router."""
        routers = self._router.routers
        if len(routers) == 1:
            yield from ProcessCollector(registry=None).collect()
        for field, (kind, name, meaning) in _ROUTER_METRICS.items():
            if len(routers) > 1 or not name.startswith("process_"):
                family = kind(name, meaning, labels=["router"])
                for each in routers:
                    family.add_metric([str(each.id)], getattr(each, field))
                yield family

    def _collect_models(self) -> Iterator[Metric]:
        models = self._models.items()
        labels = ["model", "version", "quantize", "dtype"]
        info = GaugeMetricFamily("shardline_info", "Always 1. Its labels say what is served.", labels=labels)
        for model, each in models:
            info.add_metric([model, each.state.version, each.state.quantize, each.state.dtype], 1)
        yield info
        for name, (meaning, read) in _MODEL_GAUGES.items():
            yield self._gauge(name, meaning, [(model, (), read(each)) for model, each in models])
        rows: list[Row] = [(model, (), each.open_requests) for model, each in models]
        unnamed = self._router.open_requests - sum(each.open_requests for _, each in models)
        yield self._gauge("open_requests", "Requests inside the router.", [*rows, ("", (), unnamed)])

    def _collect_keys(self) -> Iterator[Metric]:
        meaning = "1 while the file of API keys cannot be used, so that its last good keys are."
        yield GaugeMetricFamily("shardline_keys_file_fault", meaning, self._router.keys_file_fault)
        meaning = "An API key's requests that have ended."
        yield self._counter("key_requests", meaning, self._key_requests, "key", "status")
        for family, meanings in (self._counter, _KEY_COUNTERS), (self._gauge, _KEY_GAUGES):
            for field, meaning in meanings.items():
                rows = [(model, (key,), getattr(usage, field)) for (model, key), usage in self._keys.items()]
                yield family(f"key_{field}", meaning, rows, "key")

    def _collect_replicas(self) -> Iterator[Metric]:
        replicas = [
            (model, _Replica(*replica))
            for model, each in self._models.items()
            for replica in zip(each.state.replicas, each.loads, each.up, strict=True)
        ]
        for name, (meaning, read) in _REPLICA_GAUGES.items():
            yield self._gauge(
                name, meaning, [(model, (each.state.id,), read(each)) for model, each in replicas], "replica"
            )
        rows = [(model, (each.state.id,), each.state.restarts) for model, each in replicas]
        yield self._counter("restarts", "Restarts after a failure.", rows, "replica")
        for field, meaning in _COUNTERS.items():
            rows = [(model, (replica,), getattr(meter, field)) for (model, replica), meter in self._meters.items()]
            yield self._counter(field, meaning, rows, "replica")
        for field, (name, meaning) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"shardline_{name}", meaning, labels=[*self._model_label, "replica"])
            for (model, replica), meter in self._meters.items():
                histogram: Histogram = getattr(meter, field)
                bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
                buckets = zip(bounds, accumulate(histogram.counts.copy()), strict=True)
                family.add_metric(self._label_values(model, [replica]), list(buckets), histogram.sum)
            yield family

    def _collect_tiers(self) -> Iterator[Metric]:
        tiers = [
            (model, (replica.id, tier), stats)
            for model, each in self._models.items()
            for replica, own in zip(each.state.replicas, each.tiers, strict=True)
            for tier, stats in own.items()
        ]
        for field, meaning in _TIER_GAUGES.items():
            rows: list[Row] = [(model, labels, getattr(stats, field)) for model, labels, stats in tiers]
            yield self._gauge(f"kv_tier_{field}", meaning, rows, "replica", "tier")
        for field, meaning in _TIER_COUNTERS.items():
            rows = [(model, labels, count) for model, labels, name, count in self._tier_counts if name == field]
            yield self._counter(f"kv_tier_{field}", meaning, rows, "replica", "tier")
        rows = [(model, (*labels, name), n) for model, labels, name, n in self._tier_counts if name not in TIER_COUNTS]
        meaning = "Reads and writes of KV that failed. Each costs at most a recomputation."
        yield self._counter("kv_tier_faults", meaning, rows, "replica", "tier", "kind")

    def _counter(self, name: str, meaning: str, rows: Iterable[Row], *labels: str) -> Metric:
        return self._fill(CounterMetricFamily(f"shardline_{name}", meaning, labels=[*self._model_label, *labels]), rows)

    def _gauge(self, name: str, meaning: str, rows: Iterable[Row], *labels: str) -> Metric:
        return self._fill(GaugeMetricFamily(f"shardline_{name}", meaning, labels=[*self._model_label, *labels]), rows)

    def _fill(self, family: CounterMetricFamily | GaugeMetricFamily, rows: Iterable[Row]) -> Metric:
        """Adds the rows to a family. Without the label `model`, those that differ only in it are summed."""
        sums = defaultdict[tuple[str, ...], float](float)
        for model, values, value in rows:
            sums[self._label_values(model, values)] += value
        for values, value in sums.items():
            family.add_metric(values, value)
        return family

    def _label_values(self, model: str, others: Iterable[object]) -> tuple[str, ...]:
        return *(model for _ in self._model_label), *map(str, others)
