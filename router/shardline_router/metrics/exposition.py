"""Names each metric, and gives them all to Prometheus. docs/monitoring.md lists them.

No label holds a client's text: `route` is a route's pattern, or "other", and `key` is a name that the operator gave.
A removed replica's gauges go, and its totals stay for the next replica of that name.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from shardline_cluster.state import ClusterState
from shardline_core.messages import Load
from shardline_router.metrics.meters import Histogram, Meters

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


class KeyUsage(NamedTuple):
    """Says what one API key has used, and what it holds now."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    open_requests: int
    sequences: int


class RouterLoad(NamedTuple):
    """Says what the router itself holds, apart from its replicas."""

    open_requests: int
    waiting_requests: int
    stopping: bool


class Exposition:
    """Copies the metrics on the event loop, so that a thread can render them without holding up any stream."""

    def __init__(
        self,
        model: str,
        state: ClusterState,
        loads: dict[str, Load],
        up: list[bool],
        meters: Meters,
        router: RouterLoad,
        keys: dict[str, KeyUsage],
        keys_file_fault: bool,
    ) -> None:
        self._model, self._state, self._loads, self._up = model, state, loads, up
        self._router, self._keys, self._keys_file_fault = router, keys, keys_file_fault
        self._key_requests = meters.key_requests.copy()
        self._meters = {name: meters.replicas[name] for name in [*loads, *meters.replicas]}
        self._requests = meters.requests.copy()
        self._refusals = meters.refusals.copy()

    def collect(self) -> Iterator[Metric]:
        state, replicas, loads, router = self._state, self._state.replicas, self._loads.values(), self._router
        labels = {"model": self._model, "version": state.version, "quantize": state.quantize, "dtype": state.dtype}
        info = GaugeMetricFamily("shardline_info", "Always 1. Its labels say what is served.", labels=list(labels))
        info.add_metric(list(labels.values()), 1)
        yield info
        yield GaugeMetricFamily("shardline_asleep", "1 while an operator has put the server to sleep.", state.asleep)
        meaning = "Sources that could no longer restart a replica or be rolled back to; /admin/status has the reasons."
        yield GaugeMetricFamily("shardline_source_faults", meaning, len(state.source_faults))
        yield GaugeMetricFamily("shardline_open_requests", "Requests inside the router.", router.open_requests)
        yield GaugeMetricFamily(
            "shardline_waiting_requests", "Requests that no replica has yet.", router.waiting_requests
        )
        yield GaugeMetricFamily("shardline_stopping", "1 while it refuses requests to shut down.", router.stopping)
        requests = CounterMetricFamily("shardline_requests", "Requests that have ended.", labels=["route", "status"])
        for (route, status), count in self._requests.items():
            requests.add_metric([route, str(status)], count)
        yield requests
        yield _counter("refusals", "Requests that no replica could take.", "reason", self._refusals)
        yield from self._collect_keys()

        yield self._gauge("replica_up", "1 while it is ready or draining, and linked.", self._up)
        yield self._gauge("running_sequences", "Sequences in its batch.", [load.running for load in loads])
        yield self._gauge("waiting_sequences", "Sequences in its queue.", [load.waiting for load in loads])
        yield self._gauge("kv_cache_usage_ratio", "The share that sequences hold.", [load.kv_use for load in loads])
        yield self._gauge("kv_cache_tokens", "The size of its KV cache.", [each.kv_cache_tokens for each in replicas])
        windows = [each.window_cache_tokens for each in replicas]
        yield self._gauge("kv_cache_window_tokens", "The size of its sliding layers' own KV cache.", windows)
        weights = [sum(rank.weight_bytes for rank in each.ranks) for each in replicas]
        yield self._gauge("weight_bytes", "The weights that its ranks hold.", weights)
        yield _counter(
            "restarts", "Restarts after a failure.", "replica", {each.id: each.restarts for each in replicas}
        )

        for field, meaning in _COUNTERS.items():
            totals = {replica: getattr(meter, field) for replica, meter in self._meters.items()}
            yield _counter(field, meaning, "replica", totals)
        for field, (name, meaning) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"shardline_{name}", meaning, labels=["replica"])
            for replica, meter in self._meters.items():
                histogram: Histogram = getattr(meter, field)
                bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
                buckets = zip(bounds, accumulate(histogram.counts.copy()), strict=True)
                family.add_metric([replica], list(buckets), histogram.sum)
            yield family
        yield from ProcessCollector(registry=None).collect()

    def _collect_keys(self) -> Iterator[Metric]:
        meaning = "1 while the file of API keys cannot be used, so that its last good keys are."
        yield GaugeMetricFamily("shardline_keys_file_fault", meaning, self._keys_file_fault)
        meaning = "An API key's requests that have ended."
        requests = CounterMetricFamily("shardline_key_requests", meaning, labels=["key", "status"])
        for (key, status), count in self._key_requests.items():
            requests.add_metric([key, str(status)], count)
        yield requests
        for kind, meanings in (CounterMetricFamily, _KEY_COUNTERS), (GaugeMetricFamily, _KEY_GAUGES):
            for field, meaning in meanings.items():
                family = kind(f"shardline_key_{field}", meaning, labels=["key"])
                for key, usage in self._keys.items():
                    family.add_metric([key], getattr(usage, field))
                yield family

    def _gauge(self, name: str, meaning: str, values: Iterable[float]) -> Metric:
        family = GaugeMetricFamily(f"shardline_{name}", meaning, labels=["replica"])
        for replica, value in zip(self._loads, values, strict=True):
            family.add_metric([replica], value)
        return family


def _counter(name: str, meaning: str, label: str, counts: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"shardline_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
