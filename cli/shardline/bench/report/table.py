"""Prints tables of text."""

from collections.abc import Sequence

from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table as RichTable

UNWRAPPED = 1000  # a long line is better than a figure that is cut short


class Table(Struct, frozen=True):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def print(self) -> None:
        drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, header in enumerate(self.headers):
            drawn.add_column(header, justify="right" if index else "left")
        for row in self.rows:
            drawn.add_row(*row)
        Console(width=UNWRAPPED, markup=False, emoji=False, highlight=False).print(self.title, "", drawn, "", sep="\n")


def number(value: float | None) -> str:
    """Formats a value to about three significant digits, with no exponent."""
    return "-" if value is None else f"{value:,.{_decimals(value)}f}"


def spread(mean: float | None, deviation: float | None) -> str:
    if mean is None or deviation is None:
        return number(mean)
    return f"{number(mean)} ± {deviation:,.{_decimals(mean)}f}"


def _decimals(value: float) -> int:
    return sum(value < limit for limit in (100, 10, 1))
