"""Writes results to the terminal, a CSV file and a plot, as the flags ask."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Generic

import msgspec

from shardline.bench.report.plot import Curve, Panel, check_plot_path, draw
from shardline.bench.report.sheet import Row, Sheet
from shardline.bench.report.table import Table
from shardline.bench.settings import RunSettings


class Outputs(Generic[Row]):
    """Collects a benchmark's results. Create it before measuring, since it checks the output paths."""

    def __init__(self, settings: RunSettings, row_type: type[Row]) -> None:
        if settings.plot:
            check_plot_path(Path(settings.plot))
        self._settings = settings
        self._sheet = Sheet(Path(settings.csv), row_type) if settings.csv else None
        self.results: list[Row] = []

    def add(self, result: Row) -> None:
        self.results.append(result)
        if self._sheet:
            self._sheet.append(result)

    def show(self, tables: Sequence[Table], panels: Sequence[Panel | Curve], document: Mapping[str, object]) -> None:
        settings = self._settings
        if settings.json:
            print(msgspec.json.format(msgspec.json.encode(document).decode()))
        else:
            for table in tables:
                table.print()
        if settings.plot:
            draw(Path(settings.plot), settings.label or tables[0].title, panels)
