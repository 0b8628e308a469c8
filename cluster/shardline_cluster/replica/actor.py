"""Wraps one rank in a Ray actor, and imports torch only in that actor's process."""

import contextlib
import gc
import os
import secrets
import threading
import time
from collections.abc import Collection
from typing import Any, NoReturn

import ray
from ray.exceptions import RayError

from shardline_cluster.priority import restore_priority
from shardline_cluster.ray_compat import has_ended
from shardline_cluster.replica.process import Process
from shardline_core.wire import Address
from shardline_kernels.gpu import select_gpu

LOOK_SECONDS = 2.0  # for the end of the controller


class RankActor:
    """Hosts one rank. The supervisor calls `open` and then `run`; every other call goes to rank 0 over TCP."""

    def __init__(self, controller_id: str | None = None) -> None:
        self._low_priority = not restore_priority()
        self._was_spare = False
        self._failure: BaseException | None = None
        if controller_id:
            threading.Thread(target=_exit_with, args=[controller_id], daemon=True).start()

    def open(self, rank: int, leader: Address | None) -> tuple[Process, Address, bool]:
        """Returns its process, where rank 0 listens, and whether it is stuck at Ray's low priority."""
        self.prepare()
        from shardline_workers.rank.roles import Follower, Leader

        for gpu in ray.get_gpu_ids():
            select_gpu(str(gpu))
        process = Process.current()
        self._rank: Follower | Leader
        if leader:
            self._rank = Follower(rank, process.node, leader)
        else:
            self._rank = Leader(process.node)
            leader = self._rank.address
        self._rank.was_spare = self._was_spare
        return process, leader, self._low_priority

    def prepare(self) -> None:
        """Imports torch and the engine. It is called ahead of `open`, so that all ranks import at once."""
        gc.disable()
        import shardline_workers.rank.roles  # noqa: F401

        gc.freeze()  # so that a collection does not walk torch between two steps
        gc.enable()

    def warm_up(self) -> None:
        """Does ahead of time what a first load would do for any model. A spare is called with this again and again."""
        if not self._was_spare:
            self._was_spare = True
            self.prepare()
            from shardline_workers.rank.quick_start import import_ahead

            import_ahead()

    def run(self) -> None:
        """Runs the rank. This call ends only when the rank fails, which is how the supervisor learns of it.

        A restarted supervisor's call waits behind the first one, and then raises the same error.
        """
        if self._failure:
            raise self._failure
        try:
            self._rank.run()
        except BaseException as error:
            self._failure = error
            raise


def start_rank(label: str, **options: Any) -> Any:
    """Starts a rank actor in the namespace `label`. It outlives the calling controller's restart, but not its end."""
    actor_class: Any = ray.remote(RankActor)
    named = actor_class.options(name=f"rank {secrets.token_hex(8)}", namespace=label, lifetime="detached", **options)
    return named.remote(ray.get_runtime_context().get_actor_id())


def find_rank(label: str, name: str) -> Any:
    """Returns a rank actor's handle, or None if it has died."""
    with contextlib.suppress(ValueError):
        return ray.get_actor(name, label)
    return None


def rank_names(label: str) -> list[str]:
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    return [each["name"] for each in actors if each["namespace"] == label]


def end_ranks(label: str, keep: Collection[str] = ()) -> None:
    """Kills a server's rank actors, apart from those with these names."""
    for name in set(rank_names(label)).difference(keep):
        if actor := find_rank(label, name):
            ray.kill(actor)


def _exit_with(controller_id: str) -> NoReturn:
    """Frees the rank's memory and GPU after a server that was killed, and so could not end its ranks."""
    while True:
        time.sleep(LOOK_SECONDS)
        with contextlib.suppress(RayError, TimeoutError):  # the head is slow, or is restarting
            if has_ended(controller_id):
                os._exit(0)
