"""Progress bars on a terminal."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TaskID, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as RichProgress

from shardline_core.admin.record import Operation, Progress


class Bars:
    """Draws progress bars on stderr, and removes them whenever there are none to show."""

    def __init__(self) -> None:
        console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
        columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
        self._bars = RichProgress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._tasks: dict[str, TaskID] = {}
        self.visible = not self._bars.disable

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.show({})

    def show(self, bars: dict[str, Progress]) -> None:
        for name in self._tasks.keys() - bars.keys():
            self._bars.remove_task(self._tasks.pop(name))
        for name, bar in bars.items():
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task("", total=None)
            self._bars.update(self._tasks[name], description=bar.stage, completed=bar.done, total=bar.total or None)
        if bars:
            self._bars.start()
        elif self._bars.live.is_started:
            self._bars.stop()

    def show_stage(self, stage: str, done: int, total: int) -> None:
        self.show({"": Progress(stage, done, total)})

    def show_operation(self, operation: Operation) -> None:
        if now := operation.progress:
            kind = f"adding {operation.model}" if operation.kind == "models" else operation.kind
            self.show({now.stage: Progress(f"{kind}: {now.stage}", now.done, now.total)})
