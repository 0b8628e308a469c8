"""The replicas that there should be, and how that number changes."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import count

from shardline_cluster.keeper import Keeper
from shardline_cluster.replica.life import Replica


class Roster:
    """Each keeper runs for as long as it is listed."""

    def __init__(self, new_keeper: Callable[[str], Keeper]) -> None:
        self._new_keeper = new_keeper
        self._tasks: dict[Keeper, asyncio.Task[None]] = {}
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def __iter__(self) -> Iterator[Keeper]:
        return iter(sorted(self._tasks, key=lambda keeper: (len(keeper.name), keeper.name)))

    def __len__(self) -> int:
        return len(self._tasks)

    async def watch(self) -> None:
        """Ends only if a keeper does, with its error."""
        raise await self._errors.get()

    def live(self) -> list[Replica]:
        return [keeper.replica for keeper in self if keeper.replica and not keeper.replica.ranks.failure.done()]

    def add(self, number: int) -> list[Keeper]:
        """They take the lowest names that are free."""
        taken = {keeper.name for keeper in self._tasks}
        names = (name for index in count() if (name := f"r{index}") not in taken)
        keepers = [self._new_keeper(next(names)) for _ in range(number)]
        for keeper in keepers:
            self._tasks[keeper] = asyncio.create_task(keeper.run())
            self._tasks[keeper].add_done_callback(self._ended)
        return keepers

    def spare(self, number: int) -> list[Keeper]:
        """Those that would be missed least: any that do not serve, and then the last."""
        return sorted(self, key=lambda keeper: not keeper.serves)[::-1][:number]

    async def remove(self, keeper: Keeper) -> None:
        task = self._tasks.pop(keeper)
        task.cancel()
        await asyncio.wait([task])

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._errors.put_nowait(error)
