"""The goals for Llama-3-8B's shape on an H100, beside what a run measured."""

from typing import Any

from benchmarks.gpu import results
from benchmarks.gpu.results import Result


def report(found: list[Result]) -> None:
    def figure(kind: str, scheme: str, field: str = "tokens_per_second") -> Any:
        """Of one stream at the shortest context, or of the longest prompt that is one step."""
        rows = [row for row in found if (row["stage"], row["kind"]) == (f"llama-{scheme}", kind)]
        rows = [row for row in rows if row["steps"] == 1][::-1] if kind == "prefill" else rows
        return rows[0][field] if rows else None

    def over_plain(kind: str, scheme: str) -> Any:
        ours, plain = figure(kind, scheme), figure(kind, "none")
        return ours and plain and ours / plain

    for what, measured, goal in [
        ("decode's share of bandwidth at batch 1", figure("decode", "none", "bandwidth_share"), 0.8),
        ("int4 decode over bfloat16", over_plain("decode", "int4-128"), 2.2),
        ("int4 prefill over bfloat16", over_plain("prefill", "int4-128"), 0.9),
        ("FP8 prefill over bfloat16", over_plain("prefill", "fp8"), 1.5),
    ]:
        if measured:
            results.report("goal", what=what, measured=measured, goal=goal, met=measured >= goal)
