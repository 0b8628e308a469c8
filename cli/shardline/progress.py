"""An operation's progress, as a bar on a terminal."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from shardline_router.admin.record import Operation


def new_bars(console: Console) -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


class OperationBar:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._bars = new_bars(Console(stderr=True))
        self._stage: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()

    def show(self, operation: Operation) -> None:
        if not (progress := operation.progress) or self._bars.disable:
            return
        if progress.stage != self._stage:
            self._stage = progress.stage
            for task in self._bars.task_ids:
                self._bars.remove_task(task)
            self._bars.add_task(f"{self._kind}: {progress.stage}", total=None)
            self._bars.start()
        self._bars.update(self._bars.task_ids[0], completed=progress.done, total=progress.total or None)
