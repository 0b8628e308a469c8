"""The comparison's samples, and the table and plot that are made from them alone."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from shardline.bench.report.plot import Panel, Series, draw
from shardline.bench.report.table import Table, number
from shardline.bench.summary import deviation

OURS = "Shardline"


class Column(Struct, frozen=True):
    name: str
    workload: str
    figure: Literal["prefill", "decode", "total"]


COLUMNS = (
    Column("single decode", "single", "decode"),
    Column("prefill", "prefill", "prefill"),
    Column("deep prefill", "deep", "prefill"),
    Column("deep decode", "deep", "decode"),
    Column("batch total", "batch", "total"),
    Column("shared total", "shared", "total"),
    Column("copy", "copy", "decode"),
    Column("edit", "edit", "decode"),
    Column("chat", "chat", "decode"),
)


class Sample(Struct, frozen=True, kw_only=True):
    """One server's speed in one run: a row of the CSV file."""

    started: str  # when the comparison did
    machine: str
    model: str
    label: str
    row: str
    column: str
    round: int
    server: str
    tokens_per_second: Annotated[float, Meta(gt=0)]


class Cell(Struct, frozen=True):
    ours: list[float]
    theirs: list[float]
    best_peer: str

    @property
    def speeds(self) -> tuple[float, float]:
        return statistics.median(self.ours), statistics.median(self.theirs)

    @property
    def ratio(self) -> float:
        ours, theirs = self.speeds
        return ours / theirs


class Scores:
    """Each cell comes from the last comparison that measured both sides of it."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        models = list(dict.fromkeys(Path(sample.model).name for sample in samples))
        machines = dict.fromkeys(sample.machine for sample in samples)
        self._title = f"{', '.join(models)} on {', '.join(machines)}"
        speeds: defaultdict[tuple[str, str, str], defaultdict[str, list[float]]]
        speeds = defaultdict(lambda: defaultdict(list))
        for sample in samples:
            row = " ".join(filter(None, [Path(sample.model).name * (len(models) > 1), sample.row, sample.label]))
            speeds[row, sample.column, sample.started][sample.server].append(sample.tokens_per_second)

        self.cells: dict[tuple[str, str], Cell] = {}
        for (row, column, _), servers in speeds.items():
            if (ours := servers.pop(OURS, None)) and servers:
                best = max(servers, key=lambda name: statistics.median(servers[name]))
                self.cells[row, column] = Cell(ours, servers[best], best)
        self._rows = list(dict.fromkeys(row for row, _ in self.cells))
        self._columns = [each.name for each in COLUMNS if any(each.name == column for _, column in self.cells)]

    def table(self) -> Table:
        def text(cell: Cell | None) -> str:
            if cell is None:
                return "-"
            speeds = " / ".join(map(number, cell.speeds))
            return "\n".join([f"{cell.ratio:.2f}x", speeds, cell.best_peer.replace(" -", "\n-"), ""])

        title = f"{self._title}\nThe ratio; Shardline's and the best peer's median tokens a second; that peer"
        rows = [[row, *(text(self.cells.get((row, column))) for column in self._columns)] for row in self._rows]
        return Table(title, ["", *self._columns], rows)

    def plot(self, path: Path) -> None:
        draw(path, self._title, [self._panel(column) for column in self._columns])

    def _panel(self, column: str) -> Panel:
        cells = {row: self.cells[row, column] for row in self._rows if (row, column) in self.cells}

        def series(name: str, samples: list[list[float]]) -> Series:
            return Series(name, [statistics.median(each) for each in samples], [deviation(each) for each in samples])

        ours = series(OURS, [cell.ours for cell in cells.values()])
        theirs = series("The best peer", [cell.theirs for cell in cells.values()])
        return Panel(column, "tokens/s", [f"{row}\n{cell.ratio:.2f}x" for row, cell in cells.items()], [ours, theirs])
