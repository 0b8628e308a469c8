"""The rule behind `--quantize auto`. It is given its measurements, and does no I/O."""

from typing import NamedTuple

from shardline_workers.weights.schemes import AUTO, INT4, INT8, Scheme

WORTHWHILE_SPEEDUP = 1.1


class Harm(NamedTuple):
    """What holding one matrix at 4 bits costs."""

    name: str
    weights: int
    divergence: float


def choose_scheme(harms: list[Harm], int4_speedup: float, spare_bytes: int) -> Scheme:
    """`spare_bytes` is the memory left for weights once all of the layers are held in int4-32.

    A matrix goes to int8 if its share of the error is above its share of the weights. So does every other, if int4 is
    hardly faster on this machine. The most harmed for their size go first, for as long as the memory lasts.
    """
    average = sum(harm.divergence for harm in harms) / sum(harm.weights for harm in harms)
    wider = set()
    for harm in sorted(harms, key=lambda harm: -harm.divergence / harm.weights):
        extra = harm.weights * (INT8.bytes_per_weight - INT4.bytes_per_weight)
        if extra <= spare_bytes and (harm.divergence > average * harm.weights or int4_speedup < WORTHWHILE_SPEEDUP):
            wider.add(harm.name)
            spare_bytes -= int(extra)
    return Scheme(AUTO.name, INT4, INT8, {harm.name: harm.weights for harm in harms if harm.name in wider})
