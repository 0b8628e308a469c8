"""What a machine can do at best, which benchmarks are held against."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    ops_per_second: dict[str, float]  # by weight format; a multiply-add is two
