"""Breaks a workload's time down by op."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from shardline.bench.local.results import Measured
from shardline.bench.local.timing import Phase
from shardline.bench.report.table import Table, number

OUTSIDE = "outside the ops"  # scheduling, sampling and Python


class Profile(Struct, frozen=True):
    """Holds the mean seconds that rank 0 spent in each op during a run, for prefill and for decode."""

    workload: str
    prefill: dict[str, float]
    decode: dict[str, float]

    @classmethod
    def of(cls, measured: Measured) -> "Profile":
        prefills, decodes = [each.prefill for each in measured.timings], [each.decode for each in measured.timings]
        return cls(measured.workload.title, _by_op(prefills), _by_op(decodes))

    def table(self) -> Table:
        def cells(seconds: dict[str, float], op: str) -> list[str]:
            if op not in seconds:
                return ["-", "-"]
            return [number(seconds[op] * 1e3), f"{seconds[op] / sum(seconds.values()):.1%}"]

        ops = sorted(self.prefill | self.decode, key=lambda op: -self.prefill.get(op, 0) - self.decode.get(op, 0))
        rows = [[op, *cells(self.prefill, op), *cells(self.decode, op)] for op in ops]
        return Table(f"Time by op: {self.workload}", ["op", "prefill ms", "share", "decode ms", "share"], rows)


def _by_op(phases: Sequence[Phase]) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    for phase in phases:
        if phase.batches:
            for op, spent in (phase.op_seconds | {OUTSIDE: phase.seconds - sum(phase.op_seconds.values())}).items():
                seconds[op] += spent / len(phases)
    return dict(seconds)
