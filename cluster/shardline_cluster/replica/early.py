"""Starts a private Ray's first CPU ranks ahead of the controller, so that they import torch while it starts."""

import contextlib
from functools import cache
from typing import Any

import ray

from shardline_cluster.ray_compat import kv_put
from shardline_cluster.replica.actor import RankActor


def start_early_ranks(label: str, number: int) -> list[Any]:
    """Returns the actors' handles. The actors end once the caller drops those."""
    actor_class: Any = ray.remote(RankActor)
    actors = [
        actor_class.options(name=f"rank {index}", namespace=label, num_cpus=0).remote() for index in range(number)
    ]
    for actor in actors:
        actor.prepare.remote()
    return actors


def take_early_rank(label: str) -> Any:
    """Returns an early rank that no replica has had, or None."""
    return unused.pop(0) if (unused := _unused(label)) else None


@cache
def _unused(label: str) -> list[Any]:
    """Finds the early ranks. They do not end with a controller as its own do, so the next one ends them."""
    list_actors: Any = ray.util.list_named_actors
    names = [each["name"] for each in list_actors(all_namespaces=True) if each["namespace"] == label]
    actors = []
    for name in names:
        with contextlib.suppress(ValueError):  # it has died meanwhile
            actors.append(ray.get_actor(name, label))
    if names and kv_put("early ranks are taken", b"1", overwrite=False, namespace=label):
        while actors:
            ray.kill(actors.pop())
    return actors
