"""Starts a private Ray's first CPU ranks ahead of the controller, so that they import torch while it starts."""

from functools import cache
from typing import Any

import ray

from shardline_cluster.ray_compat import kv_put
from shardline_cluster.replica.actor import RankActor, find_rank, rank_names

_PREFIX = "early rank "


def start_early_ranks(label: str, number: int) -> list[Any]:
    """Returns the actors' handles. The actors end once the caller drops those."""
    actor_class: Any = ray.remote(RankActor)
    actors = [
        actor_class.options(name=f"{_PREFIX}{index}", namespace=label, num_cpus=0).remote() for index in range(number)
    ]
    for actor in actors:
        actor.prepare.remote()
    return actors


def take_early_rank(label: str) -> Any:
    """Returns an early rank that no replica has had, or None."""
    return find_rank(label, unused.pop(0)) if (unused := unused_early_ranks(label)) else None


@cache
def unused_early_ranks(label: str) -> list[str]:
    """Names the early ranks. Only the first controller gets any, since it may have used them."""
    names = [name for name in rank_names(label) if name.startswith(_PREFIX)]
    return [] if not names or kv_put("early ranks are taken", b"1", overwrite=False, namespace=label) else names
