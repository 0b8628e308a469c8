"""Reports what speculation did in each workload, so that nobody takes its gain for the speed of a step."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec import Struct

from shardline.bench.report.table import Table
from shardline.bench.workloads import Workload


class Counts(Protocol):
    accepted: int
    rejected: int


class Drafts(Struct, frozen=True):
    """Counts a workload's draft tokens, over all of its runs."""

    workload: str
    output_tokens: int
    accepted: int
    rejected: int

    @classmethod
    def of(cls, workload: Workload, output_tokens: int, parts: Iterable[Counts]) -> "Drafts":
        pairs = [(part.accepted, part.rejected) for part in parts]
        return cls(workload.title, output_tokens, sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs))


def draft_tables(drafts: Sequence[Drafts]) -> list[Table]:
    """Returns one table, or none if no workload had a draft."""
    rows = [
        [
            each.workload,
            f"{total:,}",
            f"{each.accepted / total:.0%}",
            f"{each.output_tokens / max(each.output_tokens - each.accepted, 1):.2f}",
        ]
        for each in drafts
        if (total := each.accepted + each.rejected)
    ]
    return [Table("Speculation", ["workload", "drafts", "accepted", "tokens a step"], rows)] if rows else []
